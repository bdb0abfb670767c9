// Thin wrappers of the instructions with which the blocks of a cluster work together.
#pragma once

#include "kernels/hopper/wgmma.cuh"

namespace trtconv::hopper {

// A barrier for all threads of a cluster. What a thread wrote before it arrived is seen by all that have waited.
__device__ inline void arrive_in_cluster() { TRTCONV_SM90A_ASM("barrier.cluster.arrive;" :: : "memory"); }
// It only says that this thread has read what it needs.
__device__ inline void arrive_in_cluster_unordered() {
  TRTCONV_SM90A_ASM("barrier.cluster.arrive.relaxed;" :: : "memory");
}
__device__ inline void wait_for_cluster() { TRTCONV_SM90A_ASM("barrier.cluster.wait;" :: : "memory"); }

// Reads the shared memory of the cluster's `rank`-th block.
__device__ inline float4 load_from_block(int rank, uint32_t address) {
  float4 v = {};
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [a]; }"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address), "r"(rank));
#endif
  return v;
}

}  // namespace trtconv::hopper
