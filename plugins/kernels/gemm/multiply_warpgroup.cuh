// The sm_90a multiply policy for FP16: two warpgroups of 64 rows each, whose products run while the threads load.
#pragma once

#include "kernels/gemm/tile.cuh"
#include "kernels/gemm/wgmma.cuh"

namespace trtconv::gemm {

template <int kTileColumns>
class WarpgroupMultiply {
 public:
  static constexpr int kColumns = kTileColumns;
  static constexpr bool kAsynchronous = true;

  __device__ static void publish_stage() { fence_async_proxy(); }

  __device__ void start(uint32_t stage) {
    const uint64_t a = matrix_descriptor(stage + threadIdx.x / 128 * 64 * kStepBytes);
    const uint64_t b = matrix_descriptor(stage + kRowTileBytes);
    pin_sums();
    wgmma_fence();
#pragma unroll
    for (int vector = 0; vector < kTeamLanes; vector += 2) wgmma_fp16(sums_, a + vector, b + vector);
    wgmma_commit();
  }

  // Waits until at most `kPending` of the steps started are under way.
  template <int kPending>
  __device__ void wait() {
    wgmma_wait<kPending>();
    pin_sums();
  }

  template <class Visit>
  __device__ void for_each_pair(Visit visit) const {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      const int column = n * 8 + threadIdx.x % 4 * 2;
      visit(row, column, sums_[4 * n], sums_[4 * n + 1]);
      visit(row + 8, column, sums_[4 * n + 2], sums_[4 * n + 3]);
    }
  }

 private:
  // Stops the compiler from moving a use of the sums across a fence or a wait.
  __device__ void pin_sums() {
#pragma unroll
    for (float& sum : sums_) asm volatile("" : "+f"(sum));
  }

  float sums_[kColumns / 2] = {};
};

}  // namespace trtconv::gemm
