// The main loop for every GPU: all eight warps fetch, and all multiply.
#pragma once

#include "kernels/gemm/loader.cuh"
#include "kernels/gemm/multiply_warp.cuh"
#include "kernels/gemm/portable_results.cuh"

namespace trtconv::gemm {

// Two blocks on an SM hide each other's waits, where their registers fit.
template <class Loader>
constexpr int kWidestSharingTile = Loader::kCopies ? 128 : 64;

template <class Loader, int kColumns>
struct PortablePipeline {
  static constexpr int kStageBytes = kRowTileBytes + kColumns * kStepBytes;
  static constexpr int kResidentBlocks = kColumns <= kWidestSharingTile<Loader> ? 2 : 1;
  static_assert(ResultSlab<kColumns>::kBytes <= 2 * kStageBytes);
};

// Two blocks on an SM gain more than a third stage. A loader that computes reads through L1, which is whatever the
// stages leave of shared memory.
inline int portable_stages(const Device& device, int columns, bool copies, bool may_share) {
  const auto blocks = [&](int stages) {
    return std::min(device.blocks_that_fit(stages * (kRowTileBytes + columns * kStepBytes)), may_share ? 2 : 1);
  };
  return copies && device.compute_capability >= 80 && blocks(3) == blocks(2) ? 3 : 2;
}

// A thread's part in copying a tile's weights. The columns past the last get zeros.
template <class T, int kColumns>
class WeightCopier {
 public:
  static constexpr int kRows = kColumns / kLoadGroups;

  __device__ WeightCopier(const Problem& problem, const WorkTile& work, const void* weights)
      : weights_(static_cast<const T*>(weights)),
        tap_channels_(problem.padded_channels),
        depth_(problem.taps * problem.padded_channels),
        first_((work.group * problem.columns + work.first_column + load_group()) * depth_),
        columns_left_(problem.columns - work.first_column - load_group()) {
    // Or they are worked out in each step. Beside a narrow tile, their registers are worth more.
    if constexpr (kColumns >= 128) asm volatile("" : "+r"(first_), "+r"(columns_left_));
  }

  __device__ void operator()(uint32_t stage, const KSlice& slice, int first_row = 0, int end = kRows) const {
    const StageWriter<> writer(stage + kRowTileBytes);
    const uint32_t first = first_ + slice.tap * tap_channels_ + slice.channel;
    const int columns = slice.channels ? columns_left_ : 0;
#pragma unroll
    for (int i = first_row; i < end; ++i)
      copy_async_if<Cache::kL2Only>(i * kLoadGroups < columns, writer.address(i),
                                    weights_ + (first + i * kLoadGroups * depth_));
  }

 private:
  const T* weights_;
  uint32_t tap_channels_, depth_, first_;
  int columns_left_;
};

// Copies without a branch. Beside the widest tile's stages, L1 is too small to be worth passing through.
template <int kColumns>
struct StraightWriter : StageWriter<> {
  using StageWriter<>::StageWriter;

  template <Cache kCache>
  __device__ void copy(int i, const void* source, int bytes) const {
    copy_async<kColumns == 256 ? Cache::kL2Only : kCache>(address(i), source, bytes);
  }
  template <Cache kCache, class Map>
  __device__ void copy_rows(const Map& map, const uint32_t (&vectors)[kRowsPerThread],
                            const bool (&wanted)[kRowsPerThread], int channels) const {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i)
      copy<kCache>(i, map.address(wanted[i] ? vectors[i] : 0), wanted[i] ? channels * sizeof(*map.address(0)) : 0);
  }
};

// For a loader that copies. A step has no branch, so its copies and their addresses run between its products. A block
// with an SM to itself keeps the last quarter's products for after the barrier, where they cover the first loads.
template <class Loader, class Multiply>
__device__ void accumulate_copied(const Loader& loader, const Problem& problem, const WorkTile& work,
                                  const void* weights, uint32_t shared, Multiply& multiply) {
  using Pipe = PortablePipeline<Loader, Multiply::kColumns>;
  using Copier = WeightCopier<typename Loader::Operand, Multiply::kColumns>;
  const Copier copy_weights(problem, work, weights);
  KSlice slice = slice_of<Loader>(problem, work, work.first_step), next;
  typename Loader::Cursor cursor(loader, work, slice);

  const int lead = problem.stages - 1;
  const auto after = [&](uint32_t stage) {
    return stage == shared + lead * Pipe::kStageBytes ? shared : stage + Pipe::kStageBytes;
  };
  uint32_t fetch_stage = shared, multiply_stage = shared;
  const auto fetch_rows = [&](int step) {
    next = slice_of<Loader>(problem, work, work.first_step + step + 1);
    cursor.template fetch<8>(slice, next, StraightWriter<Multiply::kColumns>(fetch_stage));
  };
  const auto finish_fetch = [&](int first_weights) {
    copy_weights(fetch_stage, slice, first_weights);
    commit_copies();
    slice = next, fetch_stage = after(fetch_stage);
  };
  const auto wait_for_stage = [&] {
    lead == 2 ? wait_for_copies<1>() : wait_for_copies<0>();
    __syncthreads();
  };

#pragma unroll 1
  for (int step = 0; step < lead; ++step) step < work.steps ? (fetch_rows(step), finish_fetch(0)) : commit_copies();
  typename Multiply::Fragments odd = {};
#pragma unroll 1
  for (int step = lead; step < work.steps; ++step, multiply_stage = after(multiply_stage)) {
    wait_for_stage();
    if constexpr (Pipe::kResidentBlocks == 1) {
      auto even = multiply.load(multiply_stage, 0);
      fetch_rows(step);
      multiply.add(odd);
      odd = multiply.load(multiply_stage, 1);
      copy_weights(fetch_stage, slice, 0, Copier::kRows / 2);
      multiply.add(even);
      even = multiply.load(multiply_stage, 2);
      finish_fetch(Copier::kRows / 2);
      multiply.add(odd);
      odd = multiply.load(multiply_stage, 3);
      multiply.add(even);
    } else {
      multiply.add_step(multiply_stage, 0, 1);
      fetch_rows(step), finish_fetch(0);
      multiply.add_step(multiply_stage, 1, 3);
    }
  }
  if constexpr (Pipe::kResidentBlocks == 1) {
    if (work.steps > lead) multiply.add(odd);
  }
#pragma unroll 1
  for (int left = min(lead, work.steps); left > 0; --left, multiply_stage = after(multiply_stage)) {
    wait_for_stage(), commit_copies();
    multiply.add_step(multiply_stage);
  }
}

// Lets the products of one step run while a loader waits for the next one's loads.
template <class Body>
struct OverlappingWriter : StageWriter<> {
  __device__ OverlappingWriter(uint32_t tile, Body body) : StageWriter<>(tile), meanwhile(body) {}

  Body meanwhile;
};

// For a loader that computes, with two stages.
template <class Loader, class Multiply>
__device__ void accumulate_computed(const Loader& loader, const Problem& problem, const WorkTile& work,
                                    const void* weights, uint32_t shared, Multiply& multiply) {
  using Pipe = PortablePipeline<Loader, Multiply::kColumns>;
  constexpr int kLoads = Pipe::kResidentBlocks == 1 ? 16 : 8;
  const WeightCopier<typename Loader::Operand, Multiply::kColumns> copy_weights(problem, work, weights);
  KSlice slice = slice_of<Loader>(problem, work, work.first_step);
  typename Loader::Cursor cursor(loader, work, slice);

  // Of a scheduler's two warps, one then keeps the tensor cores busy while the other works out addresses.
  constexpr bool kStaggers = Multiply::kColumns >= 128, kOverlaps = Loader::kOverlaps && !kStaggers;
  const bool multiplies_first = kStaggers && threadIdx.x >= kThreads / 2;

  // The first turn only fetches, and the last one only multiplies.
#pragma unroll 1
  for (int step = -1; step < work.steps; ++step) {
    if (step >= 0) wait_for_copies<0>(), __syncthreads();
    const auto multiply_quarters = [&](int first, int count) {
      static_assert(kRowsPerThread == 4, "a loader's rows stand for a step's quarters");
      if (step >= 0) multiply.add_step(shared + (step & 1) * Pipe::kStageBytes, first, count);
    };
    if (multiplies_first) multiply_quarters(0, 4);
    const bool fetches = step + 1 < work.steps;
    if (fetches) {
      const uint32_t stage = shared + (~step & 1) * Pipe::kStageBytes;
      copy_weights(stage, slice);
      const KSlice next = slice_of<Loader>(problem, work, work.first_step + step + 2);
      if constexpr (kOverlaps) {
        cursor.template fetch<kLoads>(slice, next, OverlappingWriter(stage, multiply_quarters));
      } else {
        cursor.template fetch<kLoads>(slice, next, StageWriter<>(stage));
      }
      slice = next;
    }
    commit_copies();
    if (!multiplies_first && !(kOverlaps && fetches)) multiply_quarters(0, 4);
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
    const void* weights = problem.weights[schedule.weights(work)];
    if constexpr (Single<Loaders>::kCopies) {
      accumulate_copied(loader, problem, work, weights, shared_address(shared), multiply);
    } else {
      accumulate_computed(loader, problem, work, weights, shared_address(shared), multiply);
    }
    write_accumulators(loader, member(epilogues, work.member), problem, work, schedule.rows(work), shared, multiply);
    if constexpr (!kPlansOnDevice<Loaders>) break;
    __syncthreads();
  }
}

}  // namespace trtconv::gemm
