#pragma once

#include "kernels/element.cuh"

namespace trtconv {

// Neighbouring channels as floats. Two or four of them are one atomic on Hopper.
template <class T, int kCount>
struct Channels {
  static constexpr int kSize = kCount;
  using Element = T;

  struct alignas(sizeof(T) * kSize) Stored {
    T items[kSize];
  };

  Channels() = default;
  __device__ explicit Channels(const T* source) {
    const Stored stored = *reinterpret_cast<const Stored*>(source);
    for (int i = 0; i < kSize; ++i) values[i] = float(stored.items[i]);
  }

  __device__ void store(T* destination, float scale = 1.f) const {
    Stored stored;
    for (int i = 0; i < kSize; ++i) stored.items[i] = T(values[i] * scale);
    *reinterpret_cast<Stored*>(destination) = stored;
  }
  __device__ void add(float scale, const Channels& other) {
    for (int i = 0; i < kSize; ++i) values[i] = fmaf(scale, other.values[i], values[i]);
  }
  __device__ float dot(const Channels& other) const {
    float sum = 0.f;
    for (int i = 0; i < kSize; ++i) sum = fmaf(values[i], other.values[i], sum);
    return sum;
  }
  __device__ void add_to(float* sums, float scale = 1.f) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (kSize == 4) {
      atomicAdd(reinterpret_cast<float4*>(sums),
                make_float4(scale * values[0], scale * values[1], scale * values[2], scale * values[3]));
    } else if constexpr (kSize == 2) {
      atomicAdd(reinterpret_cast<float2*>(sums), make_float2(scale * values[0], scale * values[1]));
    } else
#endif
    {
      for (int i = 0; i < kSize; ++i) atomicAdd(sums + i, scale * values[i]);
    }
  }

  float values[kSize] = {};
};

// Calls `body` with the widest Channels that divides `count`.
template <class Body>
void dispatch_channels(DataType type, int64_t count, Body&& body) {
  dispatch_dtype(FloatTypes{}, type, [&](auto element) {
    using T = decltype(element);
    count % 4 == 0 ? body(Channels<T, 4>{}) : body(Channels<T, 1>{});
  });
}

}  // namespace trtconv
