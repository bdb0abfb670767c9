// The implicit GEMM that every convolution shares.
//
// A loader says what A is. It is a kernel argument, and has:
//   Element                   The type of the features and weights.
//   kCopies                   True if it only copies, so that a deep pipeline pays; false if it computes.
//   kRowsOnDevice             True if `rows()` may be less than the capacity that the host knows.
//   rows()                    The number of rows of the GEMM.
//   output_pixel(row)         Where a row's result goes.
//   Cursor(loader, work, first slot), whose fetch(slot, next slot, writer) writes the thread's vector of each of its
//   rows for one step. Rows past the end may hold anything, but must read nothing out of bounds.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/schedule.cuh"

namespace trtconv::gemm {

template <class Loader, class Multiply>
struct Pipeline {
  static constexpr int kStageBytes = kRowTileBytes + Multiply::kColumns * kStepBytes;
  // Two blocks on a multiprocessor hide each other's waits, where their registers fit.
  static constexpr int kResidentBlocks = Multiply::kColumns <= (Loader::kCopies ? 128 : 64) ? 2 : 1;
  // The sums pass through shared memory in slabs, to reach the epilogue in runs of eight channels.
  static constexpr int kSlabColumns = Multiply::kColumns < 64 ? Multiply::kColumns : 64;
  static constexpr int kSlabPitch = kSlabColumns + 8;
  static_assert(kTileRows * kSlabPitch * sizeof(float) <= 2 * kStageBytes);

  // A loader that computes reads through L1, which is whatever the stages leave of shared memory.
  __host__ __device__ static constexpr int stages(int compute_capability) {
    if (!Loader::kCopies || compute_capability < 80) return 2;
    return Multiply::kAsynchronous && Multiply::kColumns != 128 ? 4 : 3;
  }
};

template <class Loader, class Multiply>
__device__ void accumulate(const Loader& loader, const Problem& problem, const Work& work, uint32_t shared,
                           Multiply& multiply) {
#ifdef __CUDA_ARCH__
  using T = typename Loader::Element;
  using Pipe = Pipeline<Loader, Multiply>;
  constexpr int kStages = Pipe::stages(__CUDA_ARCH__ / 10);
  constexpr int kStepsInFlight = Multiply::kAsynchronous && kStages > 3 ? 1 : 0;
  constexpr int kLead = kStages - 1 - kStepsInFlight;

  const int depth = problem.taps * problem.padded_channels;
  const T* weights = static_cast<const T*>(problem.weights) + work.group * problem.columns * depth;
  Slot slot = problem.depth.slot(work.first_step);
  typename Loader::Cursor cursor(loader, work, slot);

  // The first turns only fetch, and the last ones only multiply.
  int fetch_stage = 0, multiply_stage = 0;
#pragma unroll 1
  for (int step = -kLead; step < work.steps; ++step) {
    if (step >= 0) {
      wait_for_copies<kLead - 1>();
      Multiply::publish_stage();
      __syncthreads();
      multiply.start(shared + multiply_stage * Pipe::kStageBytes);
      multiply_stage = multiply_stage + 1 == kStages ? 0 : multiply_stage + 1;
    }
    if (step + kLead < work.steps) {
      const uint32_t stage = shared + fetch_stage * Pipe::kStageBytes;
      const StageWriter weight_writer(stage + kRowTileBytes);
      const int k = slot.tap * problem.padded_channels + slot.channel;
#pragma unroll
      for (int i = 0; i < Multiply::kColumns / kTeams; ++i) {
        const int column = min(work.first_column + thread_row(i), problem.columns - 1);
        weight_writer.copy<Cache::kL2Only>(i, weights + (column * depth + k), slot.channels ? kVectorBytes : 0);
      }
      const Slot next = problem.depth.slot(work.first_step + step + kLead + 1);
      cursor.fetch(slot, next, StageWriter(stage));
      slot = next;
      fetch_stage = fetch_stage + 1 == kStages ? 0 : fetch_stage + 1;
    }
    commit_copies();
    multiply.template wait<kStepsInFlight>();
  }
  multiply.template wait<0>();
#endif
}

__device__ inline void load_sums(const float* source, Sums& sums) {
  const float4 low = reinterpret_cast<const float4*>(source)[0], high = reinterpret_cast<const float4*>(source)[1];
  sums[0] = low.x, sums[1] = low.y, sums[2] = low.z, sums[3] = low.w;
  sums[4] = high.x, sums[5] = high.y, sums[6] = high.z, sums[7] = high.w;
}

// Hands the block's sums to the epilogue or, when K is split, leaves them for `reduce_splits`.
template <class Loader, class Multiply, class Epilogue>
__device__ void write_sums(const Loader& loader, const Epilogue& epilogue, const Problem& problem, const Work& work,
                           int rows, bool split, float* slab, const Multiply& multiply) {
  using Pipe = Pipeline<Loader, Multiply>;
  constexpr int kRuns = Pipe::kSlabColumns / kChannelAlignment, kRowStride = kThreads / kRuns;
  const bool across_channels = split || epilogue.channels_last();
  const int slab_column = (across_channels ? threadIdx.x % kRuns : threadIdx.x / kRowStride) * kChannelAlignment;
  const int top_row = across_channels ? threadIdx.x / kRuns : threadIdx.x % kRowStride;
  const int tile_rows = min(kTileRows, rows - work.first_row);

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

    const int column = work.first_column + first + slab_column;
    if (column >= problem.columns) continue;
    if (split) {
      float* partial = problem.partial_sums + (int64_t{work.split} * rows + work.first_row) * problem.partial_pitch() +
                       work.group * problem.runs_per_group() * kChannelAlignment + column;
      for (int row = top_row; row < tile_rows; row += kRowStride) {
        const auto* source = reinterpret_cast<const float4*>(slab + row * Pipe::kSlabPitch + slab_column);
        auto* destination = reinterpret_cast<float4*>(partial + row * problem.partial_pitch());
        destination[0] = source[0], destination[1] = source[1];
      }
    } else {
      const auto store = epilogue.run(work.group * problem.columns + column, min(kChannelAlignment, problem.columns - column));
#pragma unroll 1
      for (int row = top_row; row < tile_rows; row += kRowStride) {
        Sums sums;
        load_sums(slab + row * Pipe::kSlabPitch + slab_column, sums);
        store(loader.output_pixel(work.first_row + row), sums);
      }
    }
  }
}

template <class Loader, class Multiply, class Epilogue>
__global__ __launch_bounds__(kThreads, Pipeline<Loader, Multiply>::kResidentBlocks) void implicit_gemm(
    const __grid_constant__ Loader loader, const __grid_constant__ Epilogue epilogue,
    const __grid_constant__ Problem problem) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (!Multiply::kAsynchronous)
#endif
  {
    extern __shared__ __align__(1024) float shared[];
    const int rows = loader.rows();
    const Schedule schedule(problem, rows, Multiply::kColumns);
    for (int block = blockIdx.x; block < schedule.blocks(); block += gridDim.x) {
      const Work work = schedule.work(block);
      Multiply multiply;
      accumulate(loader, problem, work, shared_address(shared), multiply);
      write_sums(loader, epilogue, problem, work, rows, schedule.splits() > 1, shared, multiply);
      if constexpr (!Loader::kRowsOnDevice) break;
      __syncthreads();
    }
  }
}

// Adds the splits' sums in a fixed order, so that every run gives the same bits.
template <class Loader, class Epilogue>
__global__ void reduce_splits(const __grid_constant__ Loader loader, const __grid_constant__ Epilogue epilogue,
                              const __grid_constant__ Problem problem, int tile_columns) {
  const int rows = loader.rows();
  const int splits = Schedule(problem, rows, tile_columns).splits();
  if (splits == 1) return;
  const int row_runs = problem.groups * problem.runs_per_group();
  const int64_t split_pitch = rows * problem.partial_pitch();
  for (int run = blockIdx.x * blockDim.x + threadIdx.x; run < rows * row_runs; run += gridDim.x * blockDim.x) {
    const int row = run / row_runs, group = run % row_runs / problem.runs_per_group();
    const int column = run % problem.runs_per_group() * kChannelAlignment;
    const auto store = epilogue.run(group * problem.columns + column, min(kChannelAlignment, problem.columns - column));
    Sums total = {};
#pragma unroll 8
    for (int split = 0; split < splits; ++split) {
      Sums part;
      load_sums(problem.partial_sums + split * split_pitch + int64_t{run} * kChannelAlignment, part);
#pragma unroll
      for (int i = 0; i < kChannelAlignment; ++i) total[i] += part[i];
    }
    store(loader.output_pixel(row), total);
  }
}

}  // namespace trtconv::gemm
