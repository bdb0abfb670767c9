// How the portable loop's accumulators leave their registers.
#pragma once

#include "kernels/gemm/results.cuh"

namespace trtconv::gemm {

// They pass through shared memory in slabs, to reach the epilogue in runs of eight channels.
template <int kTileColumns>
struct ResultSlab {
  static constexpr int kColumns = kTileColumns < 64 ? kTileColumns : 64, kPitch = kColumns + 8;
  static constexpr int kBytes = kTileRows * kPitch * sizeof(float);
};

// Reads rows of accumulators from a slab in shared memory.
template <int kPitch>
struct SlabReader {
  template <int kRows>
  __device__ void operator()(const int (&rows)[kRows], AccumulatorRun (&accumulators)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) load_run(first + rows[i] * kPitch, accumulators[i]);
  }

  const float* first;
};

template <class Loader, class Multiply, class Epilogue>
__device__ void write_accumulators(const Loader& loader, const Epilogue& epilogue, const Problem& problem,
                                   WorkTile work, int rows, float* slab, const Multiply& multiply) {
  using Slab = ResultSlab<Multiply::kColumns>;
  constexpr int kRuns = Slab::kColumns / kRunWidth, kRowStride = kThreads / kRuns;
  if (work.partial >= 0) {
    float* partials = problem.partial_tile(work.partial);
    return multiply.for_each_pair([&](int row, int column, float sum, float next) {
      if (work.first_row + row < rows)
        *reinterpret_cast<float2*>(partials + row * Multiply::kColumns + column) = {sum, next};
    });
  }
  work.partial = -1;
  const bool across_channels = epilogue.channels_last();
  const int slab_column = (across_channels ? threadIdx.x % kRuns : threadIdx.x / kRowStride) * kRunWidth;
  const int top_row = across_channels ? threadIdx.x / kRuns : threadIdx.x % kRowStride;
  // Each may wait for a list of pixels, so that is done once for all slabs.
  RowPair<Epilogue> pair(loader, epilogue, work, rows, top_row, top_row + kRowStride);
  RowPair<Epilogue> other(loader, epilogue, work, rows, top_row + 2 * kRowStride, top_row + 3 * kRowStride);

#pragma unroll 1
  for (int first = 0; first < Multiply::kColumns && work.first_column + first < problem.columns;
       first += Slab::kColumns) {
    __syncthreads();
    multiply.for_each_pair([&](int row, int column, float sum, float next) {
      if (column / Slab::kColumns * Slab::kColumns == first) {
        *reinterpret_cast<float2*>(slab + row * Slab::kPitch + column % Slab::kColumns) = {sum, next};
      }
    });
    __syncthreads();
#pragma unroll 1
    for (int turn = 0; turn < kTileRows / (2 * kRowStride); ++turn) {
      pair.deliver(epilogue, problem, work, first + slab_column, SlabReader<Slab::kPitch>{slab + slab_column});
      const RowPair<Epilogue> done = pair;
      if (4 * kRowStride == kTileRows) pair = other, other = done;
    }
  }
}

}  // namespace trtconv::gemm
