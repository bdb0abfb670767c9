// The main loop for sm_90a. Blocks are persistent. Producer warps fetch A while TMA brings the weights, and
// two warpgroups multiply 64 rows each and finish them.
#pragma once

#include "kernels/gemm/hopper_results.cuh"
#include "kernels/gemm/loader.cuh"
#include "kernels/hopper/pipeline.cuh"

namespace trtconv::gemm {

template <class Loader, int kColumns>
struct HopperPipeline {
  // A producer group is the 256 threads that fetch one step. Where the registers allow two, they take turns.
  static constexpr int kProducerGroups = kColumns <= 64 && !Loader::kKeepsSteps ? 2 : 1;
  static constexpr int kBlockThreads = (1 + kProducerGroups) * kThreads;
  static constexpr int kLoadsInFlight = Loader::kKeepsSteps ? 32 : kProducerGroups == 1 && kColumns < 256 ? 16 : 8;
  // A loader that copies needs few registers, and the consumers take the rest. A spill would wait for L2.
  static constexpr int kRegisters = 65536 / kBlockThreads / 8 * 8;
  static constexpr int kProducerRegisters = Loader::kCopies       ? 64
                                            : Loader::kKeepsSteps ? 152
                                            : kColumns == 256     ? 80
                                                                  : kRegisters;
  static constexpr int kConsumerRegisters = kRegisters + kProducerGroups * (kRegisters - kProducerRegisters);

  // What the stages leave of shared memory is L1, through which loaders read.
  static constexpr int kStageBytes = kRowTileBytes + kColumns * kStepBytes;
  static constexpr int kStages = !Loader::kCopies ? 3 : kColumns == 32 ? 7 : kColumns == 64 ? 5 : 4;
  static constexpr int kLoaderAt = kStages * kStageBytes;
  static_assert(ClusterTile<kColumns>::kBytes <= kLoaderAt);
  static constexpr int kPrologueAt = kLoaderAt + Loader::kSharedBytes;
  static constexpr int kBarriersAt = kPrologueAt + Loader::kPrologueBytes;
  static constexpr int kSharedBytes = kBarriersAt + hopper::MbarrierPipeline::kBytes;
};

// All producers of a block, for a loader that has shared memory of its own.
template <int kCount>
struct Producers {
  static constexpr int kLoadGroups = kCount / kLoadGroupLanes;

  __device__ static int load_group() { return (threadIdx.x - kThreads) / kLoadGroupLanes; }
  __device__ static void sync() { asm volatile("bar.sync 1, %0;" ::"n"(kCount) : "memory"); }
};

template <int kColumns, class Loaders>
__device__ void produce(const Loaders& loaders, const Problem& problem, const TensorMaps<Loaders>& maps,
                        uint32_t shared, hopper::MbarrierPipeline pipeline) {
  using Loader = Single<Loaders>;
  using Pipe = HopperPipeline<Loader, kColumns>;
  constexpr int kProducerGroups = Pipe::kProducerGroups;
  const Tiles schedule(problem, loaders);
  int turns_to_wait = kProducerGroups == 1 ? 0 : hopper::warp_number() / 8 - 1;
  if constexpr (Loader::kSharedBytes == 0) pipeline.advance(turns_to_wait);
  for (int block = blockIdx.x; block < schedule.blocks(); block += gridDim.x) {
    WorkTile work = schedule.work(block);
    work.prologue_memory = shared + Pipe::kPrologueAt;
    KSlice slice = slice_of<Loader>(problem, work, work.first_step + turns_to_wait);
    typename Loader::Cursor cursor(member(loaders, work.member), work, slice);
    const CUtensorMap& weights = maps[schedule.weights(work)];
    const auto fetch = [&](int step) {
      const uint32_t stage = shared + pipeline.stage() * Pipe::kStageBytes;
      pipeline.wait_until_free();
      // A step is as late as its slowest warp, so the warps take turns at asking for the weights.
      if ((threadIdx.x - step / kProducerGroups * 32) % kThreads == 0) {
        pipeline.expect(kColumns * kStepBytes);
        pipeline.copy(stage + kRowTileBytes, weights, slice.tap * problem.padded_channels + slice.channel, 0,
                      hopper::ColumnOrder(problem.columns).coordinate(work.group * problem.columns + work.first_column),
                      0);
      }
      __syncwarp();
      const KSlice next = slice_of<Loader>(problem, work, step + kProducerGroups);
      cursor.template fetch<Pipe::kLoadsInFlight>(slice, next,
                                                  StageWriter<std::is_same_v<typename Loader::Operand, float>>(stage));
      Loader::kCopies ? pipeline.mark_full_after_copies() : pipeline.mark_full();
      slice = next;
    };
    const int end = work.first_step + work.steps;
    if constexpr (Loader::kSharedBytes > 0) {
#pragma unroll 1
      for (int step = work.first_step; step < end; ++step, pipeline.advance()) {
        cursor.enter(slice_of<Loader>(problem, work, step), shared + Pipe::kLoaderAt,
                     Producers<kProducerGroups * kThreads>());
        if (kProducerGroups == 1 || (turns_to_wait ^= 1)) fetch(step);
      }
    } else {
      int step = work.first_step + turns_to_wait;
#pragma unroll 1
      for (; step < end; step += kProducerGroups, pipeline.advance(kProducerGroups)) fetch(step);
      turns_to_wait = kProducerGroups == 1 ? 0 : step - end;
    }
  }
  if constexpr (Loader::kCopies) {
    commit_copies();
    wait_for_copies<0>();
  }
  if (adds_in_cluster(problem, schedule)) stand_by_in_cluster();
}

template <int kColumns, class Loaders, class Epilogues>
__device__ void consume(const Loaders& loaders, const Epilogues& epilogues, const Problem& problem, char* shared,
                        hopper::MbarrierPipeline pipeline) {
  using Loader = Single<Loaders>;
  using Pipe = HopperPipeline<Loader, kColumns>;
  // Behind a loader that copies, the tensor cores are the limit, so a step starts before the last has ended.
  constexpr int kStepsInFlight = Loader::kCopies ? 1 : 0;
  const int warp = hopper::warp_number();
  const Tiles schedule(problem, loaders);

  for (int block = blockIdx.x; block < schedule.blocks(); block += gridDim.x) {
    const WorkTile work = schedule.work(block);
    Accumulator<typename Loader::Operand> accumulators[kColumns / 2] = {};
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, pipeline.advance()) {
      const uint32_t stage = shared_address(shared) + pipeline.stage() * Pipe::kStageBytes;
      const uint64_t a = hopper::matrix_descriptor<kStepBytes>(stage + warp / 4 * 64 * kStepBytes);
      const uint64_t b = hopper::matrix_descriptor<kStepBytes>(stage + kRowTileBytes);
      pipeline.wait_until_full();
      hopper::fence_async_proxy();  // Here and not in the producers, where it would wait for their early loads.
      hopper::pin(accumulators);
      hopper::wgmma_fence();
#pragma unroll
      for (int vector = 0; vector < kLoadGroupLanes; vector += 2)
        hopper::wgmma<typename Loader::Operand>(accumulators, a + vector, b + vector);
      hopper::wgmma_commit();
      hopper::wgmma_wait<kStepsInFlight>();
      if (step >= kStepsInFlight) pipeline.mark_free(kStepsInFlight ? previous : pipeline.stage());
      previous = pipeline.stage();
    }
    hopper::wgmma_wait<0>();
    hopper::pin(accumulators);
    if constexpr (kStepsInFlight) pipeline.mark_free(previous);

    const Loader& loader = member(loaders, work.member);
    const auto& epilogue = member(epilogues, work.member);
    const int rows = schedule.rows(work);
    float converted[kColumns / 2];
    const auto& sums = as_floats(accumulators, converted);
    if (work.partial >= 0 && problem.cluster > 1)  // It is the block's last work, so the stages are free.
      return add_in_cluster(loader, epilogue, problem, work, rows, schedule.splits, shared_address(shared), sums);
    deliver_tile(loader, epilogue, problem, work, rows, sums);
  }
  if (adds_in_cluster(problem, schedule)) stand_by_in_cluster();
}

template <class Loaders, int kColumns, class Epilogues>
__global__ __launch_bounds__(HopperPipeline<Single<Loaders>, kColumns>::kBlockThreads,
                             1) void hopper_gemm(const __grid_constant__ TensorMaps<Loaders> weights,
                                                 const __grid_constant__ Loaders loader,
                                                 const __grid_constant__ Epilogues epilogue,
                                                 const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Loader = Single<Loaders>;
  using Pipe = HopperPipeline<Loader, kColumns>;
  extern __shared__ __align__(1024) char memory[];
  const hopper::MbarrierPipeline pipeline(shared_address(memory) + Pipe::kBarriersAt, Pipe::kStages);
  if (threadIdx.x == 0) pipeline.initialise(1 + (Loader::kCopies ? kThreads : kThreads / 32), kThreads / 32);
  if (threadIdx.x == 32) hopper::prefetch_tensor_map(weights[0]);
  __syncthreads();
  pdl_wait();
  if constexpr (Loader::kPrologueBytes > 0) loader.template prologue<Pipe>(problem, shared_address(memory));
  if (hopper::warp_number() < kThreads / 32) {
    hopper::set_registers<Pipe::kRegisters, Pipe::kConsumerRegisters>();
    consume<kColumns>(loader, epilogue, problem, memory, pipeline);
  } else {
    hopper::set_registers<Pipe::kRegisters, Pipe::kProducerRegisters>();
    produce<kColumns>(loader, problem, weights, shared_address(memory), pipeline);
  }
#endif
}

}  // namespace trtconv::gemm
