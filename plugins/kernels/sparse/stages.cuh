// A ring of stages in shared memory between a producer warp and its consumers, on the mbarriers of sm_80 and later.
#pragma once

#include "kernels/hopper/wgmma.cuh"

#if __CUDA_ARCH__ >= 800
#define TRTCONV_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define TRTCONV_SM80_ASM(...)
#endif

namespace trtconv::sparse {

// Each stage has a barrier that says it is full, and one that says it is free. Steps are numbered from 0 on.
template <int kStages>
class StageRing {
 public:
  static constexpr int kBytes = 16 * kStages;

  __device__ explicit StageRing(uint32_t barriers) : barriers_(barriers) {}

  // By one thread, before a __syncthreads.
  __device__ void initialise(int producer_arrivals, int consumer_arrivals) const {
    for (int i = 0; i < 2 * kStages; ++i) {
      TRTCONV_SM80_ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barriers_ + 8 * i),
                       "r"(i % 2 ? consumer_arrivals : producer_arrivals) : "memory");
    }
    hopper::fence_async_proxy();
  }

  __device__ void wait_until_free(uint32_t step) const { wait(full(step) + 8, ~step / kStages % 2); }
  __device__ void wait_until_full(uint32_t step) const { wait(full(step), step / kStages % 2); }
  // One arrival for each warp.
  __device__ void mark_full(uint32_t step) const { arrive(full(step)); }
  __device__ void mark_free(uint32_t step) const { arrive(full(step) + 8); }
  // One arrival for each thread, once its asynchronous copies have landed.
  __device__ void mark_full_after_copies(uint32_t step) const {
    TRTCONV_SM80_ASM("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(step)) : "memory");
  }
  // On Hopper: one arrival, and the promise of bulk copies of this size.
  __device__ void expect(uint32_t step, int bytes) const {
    TRTCONV_SM90A_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full(step)),
                      "r"(bytes) : "memory");
  }
  __device__ void copy_bulk(uint32_t step, uint32_t to, const void* from, int bytes) const {
    TRTCONV_SM90A_ASM(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to), "l"(from),
        "r"(bytes), "r"(full(step)) : "memory");
  }

 private:
  static_assert((kStages & kStages - 1) == 0, "a step's number may wrap");

  __device__ uint32_t full(uint32_t step) const { return barriers_ + 16 * (step % kStages); }

  __device__ static void wait(uint32_t barrier, int phase) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            barrier),
        "r"(phase)
        : "memory");
#else
    TRTCONV_SM80_ASM(
        "{ .reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done nanosleep.u32 20; "
        "@!done bra again; }" ::"r"(barrier),
        "r"(phase) : "memory");
    __syncwarp();
#endif
  }
  __device__ static void arrive(uint32_t barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      TRTCONV_SM80_ASM("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
  }

  uint32_t barriers_;
};

}  // namespace trtconv::sparse
