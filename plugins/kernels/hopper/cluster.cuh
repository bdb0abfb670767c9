// Thin wrappers of the instructions with which the blocks of a cluster work together.
#pragma once

#include "kernels/hopper/pipeline.cuh"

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

// Counts the bytes that the cluster's blocks send to this one. Unlike the cluster's barrier, it keeps what L1 holds.
// Every block has it at the same address, and it serves once.
class Mailbox {
 public:
  static constexpr int kBytes = 8;

  __device__ explicit Mailbox(uint32_t barrier) : barrier_(barrier) {}

  // By one thread, before a barrier of the cluster.
  __device__ void expect(int bytes) const {
    TRTCONV_SM90A_ASM(
        "mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        "fence.mbarrier_init.release.cluster;" ::"r"(barrier_),
        "r"(bytes) : "memory");
  }
  __device__ void send(int rank, uint32_t address, float2 pair) const {
    TRTCONV_SM90A_ASM("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];" ::"r"(
                          in_block(rank, address)),
                      "r"(in_block(rank, barrier_)), "f"(pair.x), "f"(pair.y) : "memory");
  }
  __device__ void send(int rank, uint32_t address, const uint32_t (&words)[4]) const {
    TRTCONV_SM90A_ASM(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
            in_block(rank, address)),
        "r"(in_block(rank, barrier_)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  }
  __device__ void wait() const { wait_for_phase(barrier_, 0); }

 private:
  __device__ static uint32_t in_block(int rank, uint32_t address) {
    TRTCONV_SM90A_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  uint32_t barrier_;
};

}  // namespace trtconv::hopper
