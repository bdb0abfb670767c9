// Launches the gathering kernel, after a kernel that arranges its weights.
#pragma once

#include "kernels/sparse/gather_gemm.cuh"

namespace trtconv::sparse {

// Each tile of columns has its slices and then one of zeros.
inline int64_t staged_weight_vectors(const Problem& p, int tile_columns) {
  return int64_t{ceil_div(p.columns, tile_columns)} * tile_columns * (p.slices() + 1) * kQuadLanes;
}

// Which column has this place among a tile's. A last 16 are dealt in fours, which two lanes join.
__device__ inline int column_at(int place, int columns) {
  return place < columns / 32 * 32 ? gemm::dealt_column(place)
                                   : place / 16 * 16 + place % 8 / 2 * 4 + place % 16 / 8 * 2 + place % 2;
}

// Zeroes the tickets, and writes the weights as a stage holds them. An mma takes the same word of a quad's four vectors
// from one row of an 8 x 16-byte matrix.
inline void stage_weights(const Problem& p, int tile_columns, uint4* staged, cudaStream_t stream) {
  const Divisor slices(p.slices() + 1), places(tile_columns);
  for_each(staged_weight_vectors(p, tile_columns) / kQuadLanes, stream, [=] __device__(int index) {
    if (index == 0) *p.tickets = 0;
    const auto [line, place] = places.divide(index);
    const auto [tile, slice] = slices.divide(line);
    const int column = tile * places.value() + column_at(place, places.value()), length = p.vectors();
    uint4 v[kQuadLanes] = {};
#pragma unroll
    for (int i = 0; i < kQuadLanes; ++i) {
      if (column < p.columns && slice * kQuadLanes + i < length)
        v[i] = p.weights[column * length + slice * kQuadLanes + i];
    }
    uint4* row = staged + index / 8 * 32 + index % 8;
    row[0] = {v[0].x, v[1].x, v[2].x, v[3].x}, row[8] = {v[0].y, v[1].y, v[2].y, v[3].y};
    row[16] = {v[0].z, v[1].z, v[2].z, v[3].z}, row[24] = {v[0].w, v[1].w, v[2].w, v[3].w};
  });
}

template <class T, class Shape, class Epilogue>
void launch_tiles(Problem p, const Epilogue& epilogue, Scratch scratch, cudaStream_t stream) {
  p.group_rows = Shape::kGroupRows, p.tile_groups = Shape::kWarps * Shape::kWarpRows / p.group_rows;
  p.column_tiles = ceil_div(p.columns, Shape::kColumns), p.blocks = current_device().sm_count;
  p.tickets = scratch.take<int>(1);
  uint4* staged = scratch.take<uint4>(staged_weight_vectors(p, Shape::kColumns));
  stage_weights(p, Shape::kColumns, staged, stream);
  p.weights = staged;
  launch_kernel(
      gather_gemm<T, Shape, Epilogue>,
      {static_cast<unsigned>(p.blocks), Shape::kThreads, size_t{Shared::kStagesAt} + kStages * Shape::kStageBytes},
      stream, p, epilogue);
}

}  // namespace trtconv::sparse
