// How the Hopper loop's sums leave the registers: through a slab for each warp or, when K is split over the blocks of a
// cluster, through their shared memory.
#pragma once

#include "kernels/gemm/results.cuh"
#include "kernels/hopper/cluster.cuh"

namespace trtconv::gemm {

template <class Loader, class Epilogue, int kCount>
__device__ void deliver_tile(const Loader& loader, const Epilogue& epilogue, const Problem& problem, const Work& work,
                             int rows, float* slab, const float (&sums)[kCount]) {
  // In a linear output, neighbouring threads take neighbouring pixels.
  const int lane = threadIdx.x % 32, run = (epilogue.channels_last() ? lane % 4 : lane / 8) * kChannelAlignment;
  const int top_row = 16 * hopper::warp_number() + (epilogue.channels_last() ? lane / 4 : lane % 8);
  const RowPair<Epilogue> pair(loader, epilogue, work, rows, top_row, top_row + 8);
  const int parts = min(kCount / 16, ceil_div(problem.columns - work.first_column, 32));
#pragma unroll 1
  for (int part = 0; part < parts; ++part) {
    hopper::write_slab(sums, part, slab);
    pair.deliver(epilogue, problem, work, 32 * part + run, SlabReader<hopper::kSlabPitch, 16>{slab + run});
  }
}

// A block's sums in shared memory. The halves of each run of eight lie apart, so that a warp reads without gaps.
template <int kColumns>
struct ClusterTile {
  static constexpr int kRowBytes = (kColumns + 8) * sizeof(float), kHalfBytes = kRowBytes / 2;
  static constexpr int kBytes = kTileRows * kRowBytes;

  __device__ static uint32_t offset(int row, int run, int half) {
    return row * kRowBytes + half * kHalfBytes + run * kVectorBytes;
  }

  // Adds up one run of some rows over the blocks that share the tile, two blocks at a time.
  template <int kRows>
  __device__ void operator()(const int (&rows)[kRows], Sums (&totals)[kRows]) const {
    auto& all = reinterpret_cast<float (&)[kRows * kChannelAlignment]>(totals);
#pragma unroll
    for (float& value : all) value = 0.f;
#pragma unroll 1
    for (int rank = first_rank; rank < end_rank; rank += 2) {
      float4 parts[4 * kRows];
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i)
        parts[i] = hopper::load_from_block(rank + i / (2 * kRows), run + offset(rows[i / 2 % kRows], 0, i % 2));
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        float* four = all + i % (2 * kRows) * 4;
        four[0] += parts[i].x, four[1] += parts[i].y, four[2] += parts[i].z, four[3] += parts[i].w;
      }
    }
  }

  uint32_t run;  // Its address in row 0.
  int first_rank, end_rank;
};

__device__ inline bool adds_in_cluster(const Problem& problem, const Cut& cut) {
  return problem.cluster > 1 && cut.split_tiles > 0;
}

// For the threads that have no part in `add_in_cluster`.
__device__ inline void stand_by_in_cluster() {
#pragma unroll
  for (int barrier = 0; barrier < 2; ++barrier) hopper::arrive_in_cluster_unordered(), hopper::wait_for_cluster();
}

// Each of a tile's splits finishes its share of the rows. It adds in a fixed order, so every run gives the same bits.
template <class Loader, class Epilogue, int kCount>
__device__ void add_in_cluster(const Loader& loader, const Epilogue& epilogue, const Problem& problem, Work work,
                               int rows, int splits, uint32_t memory, const float (&sums)[kCount]) {
  using Tile = ClusterTile<2 * kCount>;
  constexpr int kRuns = 2 * kCount / kChannelAlignment;
  asm volatile("bar.sync 2, %0;" ::"n"(kThreads) : "memory");  // The other warpgroup may still read `memory`.
  const int lane = threadIdx.x % 32;
  const uint32_t corner = memory + Tile::offset(threadIdx.x / 32 * 16 + lane / 4, 0, lane % 4 / 2) + lane % 2 * 8;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(corner + Tile::offset(i % 2 * 8, i / 2, 0)), "f"(sums[2 * i]),
                 "f"(sums[2 * i + 1])
                 : "memory");
  }
  hopper::arrive_in_cluster();

  const int split = work.partial & (splits - 1), first_rank = (work.partial & (problem.cluster - 1)) - split;
  const int share = kTileRows >> (__ffs(splits) - 1), run = threadIdx.x % kRuns;
  const int end = min((split + 1) * share, rows - work.first_row);
  const Tile tile = {memory + Tile::offset(0, run, 0), first_rank, first_rank + splits};
  work.partial = -1;
  int row = split * share + threadIdx.x / kRuns * 2;
  RowPair<Epilogue> pair(loader, epilogue, work, rows, row, row + 1);
  hopper::wait_for_cluster();
#pragma unroll 1
  while (row < end) {
    row += 2 * kThreads / kRuns;
    const RowPair<Epilogue> next(loader, epilogue, work, rows, row, row + 1);
    pair.deliver(epilogue, problem, work, run * kChannelAlignment, tile);
    pair = next;
  }
  hopper::arrive_in_cluster_unordered();  // No block may end while another reads its memory.
  hopper::wait_for_cluster();
}

}  // namespace trtconv::gemm
