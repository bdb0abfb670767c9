// Thin wrappers of sm_90a's warpgroup matrix instructions. They compile to nothing for other GPUs.
#pragma once

#include <cstdint>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TRTCONV_SM90A_ASM(...) asm volatile(__VA_ARGS__)
#else
#define TRTCONV_SM90A_ASM(...)
#endif

namespace trtconv::gemm {

// Rows of 128 bytes with the 128-byte swizzle, in groups of eight rows that are 1,024 bytes apart.
__device__ inline uint64_t matrix_descriptor(uint32_t address) {
  return ((address & 0x3ffff) >> 4) | (uint64_t{1} << 16) | (uint64_t{1024 >> 4} << 32) | (uint64_t{1} << 62);
}

// Makes this thread's writes to shared memory visible to wgmma.
__device__ inline void fence_async_proxy() { TRTCONV_SM90A_ASM("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void wgmma_fence() { TRTCONV_SM90A_ASM("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { TRTCONV_SM90A_ASM("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ void wgmma_wait() {
  TRTCONV_SM90A_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define TRTCONV_REGISTERS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TRTCONV_REGISTERS_32 TRTCONV_REGISTERS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TRTCONV_REGISTERS_64 TRTCONV_REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TRTCONV_REGISTERS_128 TRTCONV_REGISTERS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define TRTCONV_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define TRTCONV_SUMS_16(i) TRTCONV_SUMS_4(i), TRTCONV_SUMS_4(i + 4), TRTCONV_SUMS_4(i + 8), TRTCONV_SUMS_4(i + 12)
#define TRTCONV_SUMS_32(i) TRTCONV_SUMS_16(i), TRTCONV_SUMS_16(i + 16)
#define TRTCONV_SUMS_64(i) TRTCONV_SUMS_32(i), TRTCONV_SUMS_32(i + 32)
#define TRTCONV_SUMS_128(i) TRTCONV_SUMS_64(i), TRTCONV_SUMS_64(i + 64)

// d += a * b for 64 rows, twice as many columns as `d` has elements, and a depth of 16.
#define TRTCONV_DEFINE_WGMMA(sums, shape, descriptors) \
  __device__ inline void wgmma_fp16(float (&d)[sums], uint64_t a, uint64_t b) { \
    TRTCONV_SM90A_ASM("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" TRTCONV_REGISTERS_##sums "}, " descriptors ", 1, 1, 1, 0, 0;" : TRTCONV_SUMS_##sums(0) : "l"(a), "l"(b)); \
  }

TRTCONV_DEFINE_WGMMA(16, "m64n32k16", "%16, %17")
TRTCONV_DEFINE_WGMMA(32, "m64n64k16", "%32, %33")
TRTCONV_DEFINE_WGMMA(64, "m64n128k16", "%64, %65")
TRTCONV_DEFINE_WGMMA(128, "m64n256k16", "%128, %129")

}  // namespace trtconv::gemm
