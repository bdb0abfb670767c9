// Where a tile's sums go: to the epilogue or, when K is split, to a second kernel that adds them up first.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/launching.cuh"

namespace trtconv::gemm {

// Delivers eight columns of every `stride`-th row from `row` to `end`. `source(row)` points at a row's sums, and
// `pixel(row)` is where they go.
template <class Epilogue, class Source, class Destination>
__device__ void deliver(const Epilogue& epilogue, const Problem& problem, const Work& work,
                        int tile_column, int row, int end, int stride, Source source, Destination pixel) {
  const int column = work.first_column + tile_column;
  if (column >= problem.columns) return;
  if (work.partial >= 0) {
#pragma unroll 1
    for (; row < end; row += stride) {
      const auto* sums = reinterpret_cast<const float4*>(source(row));
      auto* partial = reinterpret_cast<float4*>(problem.partial_tile(work.partial) + row * problem.tile_columns + tile_column);
      partial[0] = sums[0], partial[1] = sums[1];
    }
    return;
  }
  const auto store = epilogue.run(work.group * problem.columns + column, min(kChannelAlignment, problem.columns - column));
#pragma unroll 1
  for (; row < end; row += stride) {
    Sums sums;
    load_sums(source(row), sums);
    store(pixel(row), sums);
  }
}

constexpr int kReduceThreads = 128;

// Adds the splits' sums in a fixed order, so that every run gives the same bits.
template <class Loader, class Epilogue>
__global__ __launch_bounds__(kReduceThreads) void reduce_splits(const __grid_constant__ Loader loader, const __grid_constant__ Epilogue epilogue,
                              const __grid_constant__ Problem problem) {
  await_earlier_kernels();
  const int rows = loader.rows(), row_runs = problem.tile_columns / kChannelAlignment;
  const Schedule schedule(problem, rows);
  // A tile has as many blocks' worth of runs as a row has runs.
  static_assert(kReduceThreads == kTileRows);
  for (int part = blockIdx.x; part < schedule.split_tiles() * row_runs; part += gridDim.x) {
    const int tile = part / row_runs, run = part % row_runs * kReduceThreads + threadIdx.x;
    const Work work = schedule.work(schedule.whole_tiles() + tile);
    const int row = work.first_row + run / row_runs, column = work.first_column + run % row_runs * kChannelAlignment;
    if (row >= rows || column >= problem.columns) continue;
    const auto store = epilogue.run(work.group * problem.columns + column, min(kChannelAlignment, problem.columns - column));
    const int pixel = loader.output_pixel(row);
    Sums total = {};
#pragma unroll 8
    for (int split = 0; split < schedule.splits(); ++split) {
      Sums sums;
      load_sums(problem.partial_tile(split * schedule.split_tiles() + tile) + run * kChannelAlignment, sums);
#pragma unroll
      for (int i = 0; i < kChannelAlignment; ++i) total[i] += sums[i];
    }
    store(pixel, total);
  }
}

}  // namespace trtconv::gemm
