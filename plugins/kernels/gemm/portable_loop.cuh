// The main loop for every GPU: all eight warps fetch, and all multiply.
#pragma once

#include "kernels/gemm/loader.cuh"
#include "kernels/gemm/multiply_warp.cuh"
#include "kernels/gemm/results.cuh"

namespace trtconv::gemm {

// Two blocks on an SM hide each other's waits, where their registers fit.
template <class Loader>
constexpr int kWidestSharingTile = Loader::kCopies ? 128 : 64;

template <class Loader, int kColumns>
struct PortablePipeline {
  static constexpr int kStageBytes = kRowTileBytes + kColumns * kStepBytes;
  static constexpr int kResidentBlocks = kColumns <= kWidestSharingTile<Loader> ? 2 : 1;
  // The accumulators pass through shared memory in slabs, to reach the epilogue in runs of eight channels.
  static constexpr int kSlabColumns = kColumns < 64 ? kColumns : 64;
  static constexpr int kSlabPitch = kSlabColumns + 8;
  static_assert(kTileRows * kSlabPitch * sizeof(float) <= 2 * kStageBytes);
};

// Two blocks on an SM gain more than a third stage. A loader that computes reads through L1, which is whatever the
// stages leave of shared memory.
inline int portable_stages(const Device& device, int columns, bool copies, bool may_share) {
  const auto blocks = [&](int stages) {
    return std::min(device.blocks_that_fit(stages * (kRowTileBytes + columns * kStepBytes)), may_share ? 2 : 1);
  };
  return copies && device.compute_capability >= 80 && blocks(3) == blocks(2) ? 3 : 2;
}

// Lets the products of one step run while a loader waits for the next one's loads.
template <class Body>
struct OverlappingWriter : StageWriter<> {
  __device__ OverlappingWriter(uint32_t tile, Body body) : StageWriter<>(tile), meanwhile(body) {}

  Body meanwhile;
};

template <class Loader, class Multiply>
__device__ void accumulate(const Loader& loader, const Problem& problem, const WorkTile& work, const void* all_weights,
                           uint32_t shared, Multiply& multiply) {
  using T = typename Loader::Operand;
  using Pipe = PortablePipeline<Loader, Multiply::kColumns>;
  constexpr int kLoads = Pipe::kResidentBlocks == 1 ? 16 : 8;
  const int stages = Loader::kCopies ? problem.stages : 2, lead = stages - 1;

  const int depth = problem.taps * problem.padded_channels;
  const T* weights = static_cast<const T*>(all_weights) + work.group * problem.columns * depth;
  KSlice slice = slice_of<Loader>(problem, work, work.first_step);
  typename Loader::Cursor cursor(loader, work, slice);

  // Of a scheduler's two warps, one then keeps the tensor cores busy while the other works out addresses.
  constexpr bool kStaggers = Multiply::kColumns >= 128, kOverlaps = Loader::kOverlaps && !kStaggers;
  const bool multiplies_first = kStaggers && (!Loader::kCopies || stages == 3) && threadIdx.x >= kThreads / 2;

  // The first turns only fetch, and the last ones only multiply.
  int fetch_stage = 0, multiply_stage = 0;
#pragma unroll 1
  for (int step = -lead; step < work.steps; ++step) {
    if (step >= 0) {
      lead == 2 ? wait_for_copies<1>() : wait_for_copies<0>();
      __syncthreads();
    }
    const auto multiply_quarters = [&](int first, int count) {
      static_assert(kRowsPerThread == 4, "a loader's rows stand for a step's quarters");
      if (step >= 0) multiply.add_step(shared + multiply_stage * Pipe::kStageBytes, first, count);
    };
    if (multiplies_first) multiply_quarters(0, 4);
    const bool fetches = step + lead < work.steps;
    if (fetches) {
      const uint32_t stage = shared + fetch_stage * Pipe::kStageBytes;
      const StageWriter<> weight_writer(stage + kRowTileBytes);
      const int k = slice.tap * problem.padded_channels + slice.channel;
#pragma unroll
      for (int i = 0; i < Multiply::kColumns / kLoadGroups; ++i) {
        const int column = min(work.first_column + thread_row(i), problem.columns - 1);
        weight_writer.copy<Cache::kL2Only>(i, weights + (column * depth + k), slice.channels ? kVectorBytes : 0);
      }
      const KSlice next = slice_of<Loader>(problem, work, work.first_step + step + lead + 1);
      if constexpr (kOverlaps) {
        cursor.template fetch<kLoads>(slice, next, OverlappingWriter(stage, multiply_quarters));
      } else {
        cursor.template fetch<kLoads>(slice, next, StageWriter<>(stage));
      }
      slice = next;
      fetch_stage = fetch_stage + 1 == stages ? 0 : fetch_stage + 1;
    }
    commit_copies();
    if (!multiplies_first && !(kOverlaps && fetches)) multiply_quarters(0, 4);
    if (step >= 0) multiply_stage = multiply_stage + 1 == stages ? 0 : multiply_stage + 1;
  }
}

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
  using Pipe = PortablePipeline<Loader, Multiply::kColumns>;
  constexpr int kRuns = Pipe::kSlabColumns / kRunWidth, kRowStride = kThreads / kRuns;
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
       first += Pipe::kSlabColumns) {
    __syncthreads();
    multiply.for_each_pair([&](int row, int column, float sum, float next) {
      if (column / Pipe::kSlabColumns * Pipe::kSlabColumns == first) {
        *reinterpret_cast<float2*>(slab + row * Pipe::kSlabPitch + column % Pipe::kSlabColumns) = {sum, next};
      }
    });
    __syncthreads();
#pragma unroll 1
    for (int turn = 0; turn < kTileRows / (2 * kRowStride); ++turn) {
      pair.deliver(epilogue, problem, work, first + slab_column, SlabReader<Pipe::kSlabPitch>{slab + slab_column});
      const RowPair<Epilogue> done = pair;
      if (4 * kRowStride == kTileRows) pair = other, other = done;
    }
  }
}

template <class Loaders, class Multiply, class Epilogues>
__global__
__launch_bounds__(kThreads, PortablePipeline<Single<Loaders>, Multiply::kColumns>::kResidentBlocks) void portable_gemm(
    const __grid_constant__ Loaders loaders, const __grid_constant__ Epilogues epilogues,
    const __grid_constant__ Problem problem) {
  pdl_wait();
  extern __shared__ __align__(1024) float shared[];
  const Tiles schedule(problem, loaders);
  for (int block = blockIdx.x; block < schedule.blocks(); block += gridDim.x) {
    const WorkTile work = schedule.work(block);
    const auto& loader = member(loaders, work.member);
    Multiply multiply;
    accumulate(loader, problem, work, problem.weights[schedule.weights(work)], shared_address(shared), multiply);
    write_accumulators(loader, member(epilogues, work.member), problem, work, schedule.rows(work), shared, multiply);
    if constexpr (!kPlansOnDevice<Loaders>) break;
    __syncthreads();
  }
}

}  // namespace trtconv::gemm
