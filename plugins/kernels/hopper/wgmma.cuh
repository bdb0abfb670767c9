// Thin wrappers of sm_90a's warpgroup matrix instructions. They compile to nothing for other GPUs.
#pragma once

#include "kernels/gemm/instructions.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TRTCONV_SM90A_ASM(...) asm volatile(__VA_ARGS__)
#else
#define TRTCONV_SM90A_ASM(...)
#endif

namespace trtconv::hopper {

// Tells the compiler that a warp's threads agree on their warp's number.
__device__ inline int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Swizzled rows of 128 or 32 bytes, in groups of eight that are `group_bytes` apart. Adding 1 moves it by 16 bytes.
template <int kRowBytes>
__device__ uint64_t matrix_descriptor(uint32_t address, uint32_t group_bytes = 8 * kRowBytes) {
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 3;
  return ((address & 0x3ffff) >> 4) | (uint64_t{1} << 16) | (uint64_t{group_bytes >> 4} << 32) | (kSwizzle << 62);
}

// Makes the writes to shared memory that this thread has seen visible to wgmma.
__device__ inline void fence_async_proxy() { TRTCONV_SM90A_ASM("fence.proxy.async.shared::cta;" :: : "memory"); }
__device__ inline void wgmma_fence() { TRTCONV_SM90A_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
__device__ inline void wgmma_commit() { TRTCONV_SM90A_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }

// The reverse of `load_matrices`.
__device__ inline void store_matrices(uint32_t address, const uint32_t (&words)[4]) {
  TRTCONV_SM90A_ASM("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
                    "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// Moves registers between a block's warpgroups.
template <int kFrom, int kTo>
__device__ void set_registers() {
  if constexpr (kTo > kFrom) TRTCONV_SM90A_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTo));
  if constexpr (kTo < kFrom) TRTCONV_SM90A_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kTo));
}

template <int kPending>
__device__ void wgmma_wait() {
  TRTCONV_SM90A_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define TRTCONV_REGISTERS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TRTCONV_REGISTERS_32 \
  TRTCONV_REGISTERS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TRTCONV_REGISTERS_64                                                         \
  TRTCONV_REGISTERS_32                                                               \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TRTCONV_ACCUMULATORS_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define TRTCONV_ACCUMULATORS_16(c, i)                                                               \
  TRTCONV_ACCUMULATORS_4(c, i), TRTCONV_ACCUMULATORS_4(c, i + 4), TRTCONV_ACCUMULATORS_4(c, i + 8), \
      TRTCONV_ACCUMULATORS_4(c, i + 12)
#define TRTCONV_ACCUMULATORS_32(c, i) TRTCONV_ACCUMULATORS_16(c, i), TRTCONV_ACCUMULATORS_16(c, i + 16)
#define TRTCONV_ACCUMULATORS_64(c, i) TRTCONV_ACCUMULATORS_32(c, i), TRTCONV_ACCUMULATORS_32(c, i + 32)

#define TRTCONV_WGMMA(count, constraint, kind, operands)                                       \
  TRTCONV_SM90A_ASM("wgmma.mma_async.sync.aligned." kind " {" TRTCONV_REGISTERS_##count        \
                    "}, " operands ";" : TRTCONV_ACCUMULATORS_##count(constraint, 0) : "l"(a), \
                    "l"(b))

// d += a * b for 64 rows, twice as many columns as `d` has elements, and 32 bytes of K.
#define TRTCONV_DEFINE_WGMMA(count, shape, descriptors)                                     \
  template <class T>                                                                        \
  __device__ void wgmma(Accumulator<T>(&d)[count], uint64_t a, uint64_t b) {                \
    if constexpr (std::is_same_v<T, __half>) {                                              \
      TRTCONV_WGMMA(count, "+f", shape "k16.f32.f16.f16", descriptors ", 1, 1, 1, 0, 0");   \
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {                                \
      TRTCONV_WGMMA(count, "+f", shape "k16.f32.bf16.bf16", descriptors ", 1, 1, 1, 0, 0"); \
    } else if constexpr (std::is_same_v<T, float>) {                                        \
      TRTCONV_WGMMA(count, "+f", shape "k8.f32.tf32.tf32", descriptors ", 1, 1, 1");        \
    } else if constexpr (std::is_same_v<T, int8_t>) {                                       \
      TRTCONV_WGMMA(count, "+r", shape "k32.s32.s8.s8", descriptors ", 1");                 \
    } else {                                                                                \
      static_assert(kUnhandled<T>, "there is no wgmma for this operand type");              \
    }                                                                                       \
  }

TRTCONV_DEFINE_WGMMA(16, "m64n32", "%16, %17")
TRTCONV_DEFINE_WGMMA(32, "m64n64", "%32, %33")
TRTCONV_DEFINE_WGMMA(64, "m64n128", "%64, %65")

// The instruction for 256 columns needs more registers than a block of 512 threads starts with. B has rows of 128
// bytes.
template <class T>
__device__ void wgmma(Accumulator<T> (&d)[128], uint64_t a, uint64_t b) {
  auto& halves = reinterpret_cast<Accumulator<T>(&)[2][64]>(d);
  wgmma<T>(halves[0], a, b);
  wgmma<T>(halves[1], a, b + 128 * 128 / 16);
}

// Core matrices of 8 rows of 16 bytes, with no swizzle: 128 bytes apart along K, and `group_bytes` along the rows.
__device__ inline uint64_t plain_descriptor(uint32_t address, uint32_t group_bytes) {
  return ((address & 0x3ffff) >> 4) | (uint64_t{128 >> 4} << 16) | (uint64_t{group_bytes >> 4} << 32);
}

#define TRTCONV_WGMMA_FROM_REGISTERS(count, kind, operands)                                             \
  TRTCONV_SM90A_ASM("wgmma.mma_async.sync.aligned." kind " {" TRTCONV_REGISTERS_##count                 \
                    "}, " operands ", 1, 1, 1, 0;" : TRTCONV_ACCUMULATORS_##count("+f", 0) : "r"(a[0]), \
                    "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// The same in 16 bits, with A in the registers that mma.sync would take.
#define TRTCONV_DEFINE_WGMMA_FROM_REGISTERS(count, shape, operands)              \
  template <class T>                                                             \
  __device__ void wgmma(float (&d)[count], const uint32_t (&a)[4], uint64_t b) { \
    if constexpr (std::is_same_v<T, __half>) {                                   \
      TRTCONV_WGMMA_FROM_REGISTERS(count, shape "k16.f32.f16.f16", operands);    \
    } else {                                                                     \
      static_assert(std::is_same_v<T, __nv_bfloat16>);                           \
      TRTCONV_WGMMA_FROM_REGISTERS(count, shape "k16.f32.bf16.bf16", operands);  \
    }                                                                            \
  }

TRTCONV_DEFINE_WGMMA_FROM_REGISTERS(32, "m64n64", "{%32, %33, %34, %35}, %36")
TRTCONV_DEFINE_WGMMA_FROM_REGISTERS(64, "m64n128", "{%64, %65, %66, %67}, %68")

// Stops the compiler from moving a use of the accumulators across a fence or a wait.
template <int kCount>
__device__ void pin(float (&accumulators)[kCount]) {
#pragma unroll
  for (float& sum : accumulators) asm volatile("" : "+f"(sum));
}
template <int kCount>
__device__ void pin(int32_t (&accumulators)[kCount]) {
#pragma unroll
  for (int32_t& sum : accumulators) asm volatile("" : "+r"(sum));
}

}  // namespace trtconv::hopper
