// Sixteen bytes of channels: the unit in which kernels read and write features.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/element.cuh"

namespace trtconv {

constexpr int kVectorBytes = 16;

// Kernels finish and store channels in runs of this many: it is the width of an epilogue.
constexpr int kRunWidth = 8;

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

  // Zeros unless `wanted`. These two take no branch.
  static __device__ Vector load_if(bool wanted, const T* source) {
    Vector v = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%5]; }"
                 : "+r"(v.words[0]), "+r"(v.words[1]), "+r"(v.words[2]), "+r"(v.words[3])
                 : "r"(int{wanted}), "l"(source));
    return v;
  }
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
      } else {
        result.set_pair(i, ElementTraits<T>::round(values[2 * i], values[2 * i + 1]));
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
      } else {
        set_pair(i, ElementTraits<T>::fma(weight, other.pair(i), pair(i)));
      }
    }
  }

  // Zeroes the elements from `count` on, whatever they hold.
  __device__ void keep_first(int count) {
    constexpr int kPerWord = kSize / 4;
    static_assert(kPerWord <= 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int left = count - i * kPerWord;
      words[i] &= left >= kPerWord ? 0xffffffffu : left > 0 ? 0xffffu : 0u;
    }
  }

 private:
  using Pair = typename ElementTraits<T>::Pair;

  __device__ Pair pair(int i) const {
    static_assert(sizeof(T) == 2, "8-bit elements are only copied");
    return reinterpret_cast<const Pair&>(words[i]);
  }
  __device__ void set_pair(int i, Pair value) { words[i] = reinterpret_cast<const uint32_t&>(value); }
};

}  // namespace trtconv
