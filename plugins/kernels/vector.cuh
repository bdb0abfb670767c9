// Sixteen bytes of channels: the unit in which kernels read and write features.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/tensor.h"

namespace trtconv {

constexpr int kVectorBytes = 16;

template <DataType kType>
using ElementOf = std::conditional_t<kType == DataType::kHalf, __half, float>;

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

  static __device__ Vector from_floats(const float* values) {
    Vector result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        result.words[i] = __float_as_uint(values[i]);
      } else {
        result.set_pair(i, __floats2half2_rn(values[2 * i], values[2 * i + 1]));
      }
    }
    return result;
  }

  // An index must be known at compile time, or the vector leaves the registers.
  __device__ T element(int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      return i % 2 ? __high2half(pair(i / 2)) : __low2half(pair(i / 2));
    }
  }
  __device__ float operator[](int i) const { return float(element(i)); }
  __device__ bool any_bit(int i) const {
    return sizeof(T) == 4 ? words[i % 4] != 0 : (words[i / 2] & (i % 2 ? 0xffff0000u : 0xffffu)) != 0;
  }

  // this += weight * other, in T.
  __device__ void add_scaled(T weight, const Vector& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        words[i] = __float_as_uint(fmaf(weight, other[i], (*this)[i]));
      } else {
        set_pair(i, __hfma2(__half2half2(weight), other.pair(i), pair(i)));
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
  __device__ __half2 pair(int i) const { return reinterpret_cast<const __half2&>(words[i]); }
  __device__ void set_pair(int i, __half2 value) { words[i] = reinterpret_cast<const uint32_t&>(value); }
};

}  // namespace trtconv
