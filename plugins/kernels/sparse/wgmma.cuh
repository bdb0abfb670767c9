// wgmma with A in registers, for the gathering kernel's widths and types.
#pragma once

#include "kernels/hopper/wgmma.cuh"

namespace trtconv::sparse {

#define TRTCONV_REGISTERS_48 \
  TRTCONV_REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TRTCONV_ACCUMULATORS_48(c, i) TRTCONV_ACCUMULATORS_32(c, i), TRTCONV_ACCUMULATORS_16(c, i + 32)

#define TRTCONV_GATHERED_WGMMA(count, constraint, kind, operands)                                 \
  TRTCONV_SM90A_ASM("wgmma.mma_async.sync.aligned." kind " {" TRTCONV_REGISTERS_##count           \
                    "}, " operands ";" : TRTCONV_ACCUMULATORS_##count(constraint, 0) : "r"(a[0]), \
                    "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

#define TRTCONV_DEFINE_GATHERED_WGMMA(count, shape, operands)                                  \
  template <class T>                                                                           \
  __device__ void wgmma(Accumulator<T>(&d)[count], const uint32_t (&a)[4], uint64_t b) {       \
    if constexpr (std::is_same_v<T, __half>) {                                                 \
      TRTCONV_GATHERED_WGMMA(count, "+f", shape "k16.f32.f16.f16", operands ", 1, 1, 1, 0");   \
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {                                   \
      TRTCONV_GATHERED_WGMMA(count, "+f", shape "k16.f32.bf16.bf16", operands ", 1, 1, 1, 0"); \
    } else {                                                                                   \
      static_assert(std::is_same_v<T, int8_t>);                                                \
      TRTCONV_GATHERED_WGMMA(count, "+r", shape "k32.s32.s8.s8", operands ", 1");              \
    }                                                                                          \
  }

TRTCONV_DEFINE_GATHERED_WGMMA(32, "m64n64", "{%32, %33, %34, %35}, %36")
TRTCONV_DEFINE_GATHERED_WGMMA(48, "m64n96", "{%48, %49, %50, %51}, %52")
TRTCONV_DEFINE_GATHERED_WGMMA(64, "m64n128", "{%64, %65, %66, %67}, %68")

}  // namespace trtconv::sparse
