#pragma once

#include "kernels/vector.cuh"

namespace trtconv {

// A lane's channels and their sums: 16 bytes, or one channel where a token is not made of those.
template <class T, bool kVector>
struct ChannelRun {
  static constexpr int kSize = kVector ? Vector<T>::kSize : 1;
  static constexpr bool kPacked = kVector && sizeof(T) == 2;
  static constexpr uint32_t kAll = (1u << kSize) - 1, kLowerHalf = (1u << kSize / 2) - 1;
  using Data = std::conditional_t<kVector, uint4, T>;

  // The four corners' weights, as they travel between lanes.
  struct Weights {
    uint32_t words[kPacked ? 2 : 4];
  };

  static __device__ Weights pack(const float (&corners)[2][2]) {
    Weights result;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if constexpr (kPacked) {
        const auto pair = ElementTraits<T>::round(corners[row][0], corners[row][1]);
        result.words[row] = reinterpret_cast<const uint32_t&>(pair);
      } else {
        result.words[2 * row] = __float_as_uint(corners[row][0]);
        result.words[2 * row + 1] = __float_as_uint(corners[row][1]);
      }
    }
    return result;
  }

  // One sample is blended in T. The samples are summed in FP32, where the earlier ones are multiplied by `rescale`.
  __device__ void add(const Data (&corners)[4], const Weights& weights, float rescale) {
    if constexpr (kVector) {
      Vector<T> sample = {}, shares = {};
      memcpy(shares.words, weights.words, sizeof weights);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sample.add_scaled(shares.element(i), {{corners[i].x, corners[i].y, corners[i].z, corners[i].w}});
#pragma unroll
      for (int i = 0; i < kSize; ++i) accumulators[i] = fmaf(accumulators[i], rescale, sample[i]);
    } else {
      accumulators[0] *= rescale;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        accumulators[0] = fmaf(__uint_as_float(weights.words[i]), float(corners[i]), accumulators[0]);
    }
  }

  // A bit for each of its channels in that range, which must hold one.
  static __device__ uint32_t between(int begin, int end) { return (1u << min(end, kSize)) - (1u << max(begin, 0)); }

  __device__ void store(float scale, Data* destination, uint32_t channels = kAll) {
    T* first = reinterpret_cast<T*>(destination);
#pragma unroll
    for (float& sum : accumulators) sum *= scale;
    if constexpr (kVector) {
      const Vector<T> result = Vector<T>::from_floats(accumulators);
      if (channels == kAll) return result.store(first);
      if (const bool upper = channels == (kAll ^ kLowerHalf); upper || channels == kLowerHalf) {
        const uint32_t* words = result.words;
        reinterpret_cast<uint2*>(first)[upper] = upper ? uint2{words[2], words[3]} : uint2{words[0], words[1]};
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (channels >> i & 1) first[i] = T(accumulators[i]);
    }
  }

  float accumulators[kSize] = {};
};

}  // namespace trtconv
