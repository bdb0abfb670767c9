// An mbarrier pipeline of stages in shared memory between producers and consumers, and the TMA copies that fill it.
#pragma once

#include "kernels/hopper/tensor_map.h"
#include "kernels/hopper/wgmma.cuh"

namespace trtconv::hopper {

__device__ inline void wait_for_phase(uint32_t barrier, int phase) {
  TRTCONV_SM90A_ASM(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
          barrier),
      "r"(phase) : "memory");
}

// A thread's place in the pipeline. Each stage has a barrier that says it is full, and one that says it is free.
class MbarrierPipeline {
 public:
  static constexpr int kBytes = 128;  // For up to eight stages.

  __device__ MbarrierPipeline(uint32_t barriers, int stages) : barriers_(barriers), stages_(stages) {}

  // By one thread, before a __syncthreads.
  __device__ void initialise(int producer_arrivals, int consumer_arrivals) const {
    for (int i = 0; i < 2 * stages_; ++i) {
      TRTCONV_SM90A_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers_ + 8 * i),
                        "r"(i % 2 ? consumer_arrivals : producer_arrivals));
    }
    fence_async_proxy();
  }

  __device__ int stage() const { return stage_; }
  __device__ void advance(int steps = 1) {
    if ((stage_ += steps) >= stages_) stage_ -= stages_, phase_ ^= 1;
  }

  __device__ void wait_until_free() const { wait_for_phase(full() + 8, phase_ ^ 1); }
  __device__ void wait_until_full() const { wait_for_phase(full(), phase_); }
  // One arrival for each warp.
  __device__ void mark_full() const { arrive(full()); }
  __device__ void mark_free(int stage) const { arrive(barriers_ + 16 * stage + 8); }
  // One arrival for each thread, once its asynchronous copies have landed.
  __device__ void mark_full_after_copies() const {
    TRTCONV_SM90A_ASM("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full()) : "memory");
  }

  // One arrival, and the promise of TMA copies of this size.
  __device__ void expect(int bytes) const {
    TRTCONV_SM90A_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
  }
  // Copies the box at these coordinates, the fastest first.
  __device__ void copy(uint32_t to, const CUtensorMap& map, int a, int b, int c, int d) const {
    TRTCONV_SM90A_ASM(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
        "[%2];" ::"r"(to),
        "l"(&map), "r"(full()), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  }
  __device__ void copy(uint32_t to, const CUtensorMap& map, int a, int b, int c, int d, int e) const {
    TRTCONV_SM90A_ASM(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], "
        "[%2];" ::"r"(to),
        "l"(&map), "r"(full()), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e) : "memory");
  }

 private:
  __device__ uint32_t full() const { return barriers_ + 16 * stage_; }
  __device__ static void arrive(uint32_t barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) TRTCONV_SM90A_ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  uint32_t barriers_;
  int stages_, stage_ = 0, phase_ = 0;
};

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  TRTCONV_SM90A_ASM("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace trtconv::hopper
