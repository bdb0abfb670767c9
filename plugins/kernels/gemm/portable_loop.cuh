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

  // A loader that computes reads through L1, which is whatever the stages leave of shared memory.
  __host__ __device__ static constexpr int stages(int compute_capability) {
    return Loader::kCopies && compute_capability >= 80 ? 3 : 2;
  }
};

template <class Loader, class Multiply>
__device__ void accumulate(const Loader& loader, const Problem& problem, const WorkTile& work, uint32_t shared,
                           Multiply& multiply) {
#ifdef __CUDA_ARCH__
  using T = typename Loader::Operand;
  using Pipe = PortablePipeline<Loader, Multiply::kColumns>;
  constexpr int kStages = Pipe::stages(__CUDA_ARCH__ / 10), kLead = kStages - 1;

  const int depth = problem.taps * problem.padded_channels;
  const T* weights = static_cast<const T*>(problem.weights) + work.group * problem.columns * depth;
  KSlice slice = problem.k_order.slice<Loader::kWholeSteps>(work.first_step);
  typename Loader::Cursor cursor(loader, work, slice);

  // The first turns only fetch, and the last ones only multiply.
  int fetch_stage = 0, multiply_stage = 0;
#pragma unroll 1
  for (int step = -kLead; step < work.steps; ++step) {
    if (step >= 0) {
      wait_for_copies<kLead - 1>();
      __syncthreads();
    }
    if (step + kLead < work.steps) {
      const uint32_t stage = shared + fetch_stage * Pipe::kStageBytes;
      const StageWriter<> weight_writer(stage + kRowTileBytes);
      const int k = slice.tap * problem.padded_channels + slice.channel;
#pragma unroll
      for (int i = 0; i < Multiply::kColumns / kLoadGroups; ++i) {
        const int column = min(work.first_column + thread_row(i), problem.columns - 1);
        weight_writer.copy<Cache::kL2Only>(i, weights + (column * depth + k), slice.channels ? kVectorBytes : 0);
      }
      const KSlice next = problem.k_order.slice<Loader::kWholeSteps>(work.first_step + step + kLead + 1);
      cursor.template fetch<Pipe::kResidentBlocks == 1 ? 16 : 8>(slice, next, StageWriter<>(stage));
      slice = next;
      fetch_stage = fetch_stage + 1 == kStages ? 0 : fetch_stage + 1;
    }
    commit_copies();
    if (step >= 0) {
      multiply.add_step(shared + multiply_stage * Pipe::kStageBytes);
      multiply_stage = multiply_stage + 1 == kStages ? 0 : multiply_stage + 1;
    }
  }
#endif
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
                                   const WorkTile& work, int rows, float* slab, const Multiply& multiply) {
  using Pipe = PortablePipeline<Loader, Multiply::kColumns>;
  constexpr int kRuns = Pipe::kSlabColumns / kRunWidth, kRowStride = kThreads / kRuns;
  const bool across_channels = work.partial >= 0 || epilogue.channels_last();
  const int slab_column = (across_channels ? threadIdx.x % kRuns : threadIdx.x / kRowStride) * kRunWidth;
  const int top_row = across_channels ? threadIdx.x / kRuns : threadIdx.x % kRowStride;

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
    for (int row = top_row; row < kTileRows; row += 2 * kRowStride) {
      RowPair<Epilogue>(loader, epilogue, work, rows, row, row + kRowStride)
          .deliver(epilogue, problem, work, first + slab_column, SlabReader<Pipe::kSlabPitch>{slab + slab_column});
    }
  }
}

template <class Loader, class Multiply, class Epilogue>
__global__
__launch_bounds__(kThreads, PortablePipeline<Loader, Multiply::kColumns>::kResidentBlocks) void portable_gemm(
    const __grid_constant__ Loader loader, const __grid_constant__ Epilogue epilogue,
    const __grid_constant__ Problem problem) {
  pdl_wait();
  extern __shared__ __align__(1024) float shared[];
  const int rows = loader.rows();
  const Schedule schedule(problem, loader);
  for (int block = blockIdx.x; block < schedule.blocks(); block += gridDim.x) {
    const WorkTile work = schedule.work(block);
    Multiply multiply;
    accumulate(loader, problem, work, shared_address(shared), multiply);
    write_accumulators(loader, epilogue, problem, work, rows, shared, multiply);
    if constexpr (!Loader::kRowsOnDevice) break;
    __syncthreads();
  }
}

}  // namespace trtconv::gemm
