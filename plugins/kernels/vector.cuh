// Sixteen bytes of channels: the unit in which kernels read and write features.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/tensor.h"

namespace trtconv {

constexpr int kVectorBytes = 16;

// Calls `body` with a value of the C++ type of these floats.
template <class Body>
void with_element(DataType type, Body&& body) {
  if (type == DataType::kHalf) return body(__half{});
  if (type == DataType::kBFloat16) return body(__nv_bfloat16{});
  body(float{});
}

template <class T>
struct alignas(kVectorBytes) Vector {
  static constexpr int kSize = kVectorBytes / sizeof(T);

  uint32_t words[4];

  static __device__ Vector load(const T* source) {
    const uint4 v = __ldg(reinterpret_cast<const uint4*>(source));
    return {{v.x, v.y, v.z, v.w}};
  }
  __device__ void store(T* destination) const {
    *reinterpret_cast<uint4*>(destination) = make_uint4(words[0], words[1], words[2], words[3]);
  }

  // Without a branch.
  __device__ void store_if(bool wanted, T* destination) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{wanted}),
        "l"(destination), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }

  static __device__ Vector from_floats(const float* values) {
    Vector result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        result.words[i] = __float_as_uint(values[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        result.set_pair(i, __floats2half2_rn(values[2 * i], values[2 * i + 1]));
      } else {
        result.set_pair(i, __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
      }
    }
    return result;
  }

  // An index must be known at compile time, or the vector leaves the registers.
  __device__ T element(int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      return i % 2 ? pair(i / 2).y : pair(i / 2).x;
    }
  }
  __device__ float operator[](int i) const { return float(element(i)); }

  // this += weight * other, in T.
  __device__ void add_scaled(T weight, const Vector& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        words[i] = __float_as_uint(fmaf(weight, other[i], (*this)[i]));
#if __CUDA_ARCH__ < 800
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {  // sm_75 has no arithmetic in BF16.
        set_pair(i, __floats2bfloat162_rn(fmaf(float(weight), other[2 * i], (*this)[2 * i]),
                                          fmaf(float(weight), other[2 * i + 1], (*this)[2 * i + 1])));
#endif
      } else {
        set_pair(i, __hfma2(Pair(weight, weight), other.pair(i), pair(i)));
      }
    }
  }

  // Zeroes the elements from `count` on, whatever they hold.
  __device__ void keep_first(int count) {
    constexpr int kPerWord = kSize / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int left = count - i * kPerWord;
      words[i] &= left >= kPerWord ? 0xffffffffu : left > 0 ? 0xffffu : 0u;
    }
  }

 private:
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  __device__ Pair pair(int i) const { return reinterpret_cast<const Pair&>(words[i]); }
  __device__ void set_pair(int i, Pair value) { words[i] = reinterpret_cast<const uint32_t&>(value); }
};

}  // namespace trtconv
