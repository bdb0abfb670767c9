// The C++ types of the kernels' elements. A type that is missing here does not compile.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <tuple>
#include <type_traits>

#include "core/tensor.h"

namespace trtconv {

template <class T>
struct ElementTraits;

template <>
struct ElementTraits<float> {
  static constexpr DataType kType = DataType::kFloat;
  using Accumulator = float;
  using Pair = float2;
};

template <>
struct ElementTraits<__half> {
  static constexpr DataType kType = DataType::kHalf;
  using Accumulator = float;
  using Pair = __half2;

  static __device__ Pair round(float x, float y) { return __floats2half2_rn(x, y); }
  static __device__ Pair fma(__half a, Pair b, Pair c) { return __hfma2(Pair(a, a), b, c); }
};

template <>
struct ElementTraits<__nv_bfloat16> {
  static constexpr DataType kType = DataType::kBFloat16;
  using Accumulator = float;
  using Pair = __nv_bfloat162;

  static __device__ Pair round(float x, float y) { return __floats2bfloat162_rn(x, y); }
  static __device__ Pair fma(__nv_bfloat16 a, Pair b, Pair c) {
#if __CUDA_ARCH__ < 800  // sm_75 has no arithmetic in BF16.
    return round(fmaf(float(a), float(b.x), float(c.x)), fmaf(float(a), float(b.y), float(c.y)));
#else
    return __hfma2(Pair(a, a), b, c);
#endif
  }
};

// Only an operand of the main loop.
template <>
struct ElementTraits<int8_t> {
  static constexpr DataType kType = DataType::kInt8;
  using Accumulator = int32_t;
  using Pair = char2;
};

using Elements = std::tuple<float, __half, __nv_bfloat16>;

// In which products of two operands are summed.
template <class Operand>
using Accumulator = typename ElementTraits<Operand>::Accumulator;

// For the last branch of an `if constexpr` over types.
template <class T>
constexpr bool kUnhandled = false;

template <DataType kType, size_t kIndex = 0>
auto element_of() {
  using T = std::tuple_element_t<kIndex, Elements>;
  if constexpr (ElementTraits<T>::kType == kType) {
    return T{};
  } else {
    return element_of<kType, kIndex + 1>();
  }
}

// Calls `body` with a value of `type`'s C++ type, and refuses a type that is not in the list.
template <DataType... kTypes, class Body>
void dispatch_dtype(TypeList<kTypes...>, DataType type, Body&& body) {
  const bool found = ((type == kTypes && (body(element_of<kTypes>()), true)) || ...);
  require(found, "there is no kernel for ", name_of(type));
}

template <class T>
void require_element(const Tensor& tensor) {
  require(tensor.type == ElementTraits<T>::kType, tensor.name, " holds ", name_of(tensor.type),
          ", but the kernel is for ", name_of(ElementTraits<T>::kType));
}

}  // namespace trtconv
