// Gradients of interpolated samples. A few lanes of a warp share out one sample's channels.
#pragma once

#include "gradients/channels.cuh"
#include "kernels/launching.cuh"

namespace trtconv::gradients {

constexpr int kThreads = 256;

template <int kRank>
struct Sample {
  // A position that is huge or NaN lies outside.
  __device__ void place(int axis, int size, int base, float offset) {
    const bool usable = fabsf(offset) < 0x1p30f;
    const float whole = usable ? floorf(offset) : 0.f;
    sizes[axis] = usable ? size : 0, cells[axis] = base + static_cast<int>(whole);
    fractions[axis] = usable ? offset - whole : 0.f;
  }

  // Adds these channels' share to the gradients, and gives their interpolated values.
  template <class Run>
  __device__ Run pull_back(const Run& gradient, const typename Run::Element* source, float* sums, int64_t start,
                           int pitch) {
    Run blend;
#pragma unroll
    for (int corner = 0; corner < 1 << kRank; ++corner) {
      float shares[kRank], share = 1.f;
      int64_t index = 0;
      bool inside = true;
#pragma unroll
      for (int axis = 0; axis < kRank; ++axis) {
        const int side = corner >> axis & 1, cell = cells[axis] + side;
        share *= shares[axis] = side ? fractions[axis] : 1.f - fractions[axis];
        index = index * sizes[axis] + cell, inside &= cell >= 0 && cell < sizes[axis];
      }
      if (!inside) continue;
      const Run value(source + start + index * pitch);
      const float product = gradient.dot(value);
      blend.add(share, value);
      of_weight = fmaf(share, product, of_weight);
#pragma unroll
      for (int axis = 0; axis < kRank; ++axis) {
        float slope = corner >> axis & 1 ? weight : -weight;
#pragma unroll
        for (int other = 0; other < kRank; ++other) slope *= other == axis ? 1.f : shares[other];
        of_position[axis] = fmaf(slope, product, of_position[axis]);
      }
      if (sums && share != 0.f) gradient.add_to(sums + start + index * pitch, share * weight);
    }
    return blend;
  }

  // Without the gradients.
  __device__ Sample from_lane(int lane, int lanes) const {
    Sample other;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      other.sizes[axis] = __shfl_sync(~0u, sizes[axis], lane, lanes);
      other.cells[axis] = __shfl_sync(~0u, cells[axis], lane, lanes);
      other.fractions[axis] = __shfl_sync(~0u, fractions[axis], lane, lanes);
    }
    other.weight = __shfl_sync(~0u, weight, lane, lanes);
    return other;
  }

  __device__ void sum_over(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      of_weight += __shfl_xor_sync(~0u, of_weight, distance);
#pragma unroll
      for (float& sum : of_position) sum += __shfl_xor_sync(~0u, sum, distance);
    }
  }

  int sizes[kRank], cells[kRank];
  float fractions[kRank], weight, of_weight = 0.f, of_position[kRank] = {};
};

// Which sample a thread has. Those past the last one stay for the shuffles, and do nothing else.
struct Lanes {
  Lanes(int64_t samples, int runs) : samples(samples) {
    require(samples <= INT32_MAX, "the layer has too many samples for one launch");
    while (count < 32 && count < runs) count *= 2, ++shift;
  }
  Grid grid() const { return {block_count(samples, kThreads >> shift), kThreads}; }
  __device__ uint32_t number() const { return blockIdx.x * (kThreads >> shift) + (threadIdx.x >> shift); }
  __device__ bool real() const { return number() < samples; }
  __device__ int sample() const { return real() ? number() : 0; }
  __device__ int lane() const { return threadIdx.x & (count - 1); }

  int64_t samples;
  int count = 1, shift = 0;
};

// Offsets or a mask, and their gradient: FP32 or T, with the channels first or last.
template <class T>
struct Maps {
  Maps(const Tensor& values, const Tensor& gradient)
      : values(values.data), gradient(gradient.data), wide(values.type == DataType::kFloat) {
    if (!values) return;
    const bool last = values.layout == Layout::kChannelsLast;
    image = values.volume(1), channel = last ? 1 : values.volume(2), pixel = last ? values.size(1) : 1;
  }
  __device__ int64_t at(int n, int c, int p) const { return n * image + c * channel + p * pixel; }
  __device__ float load(int64_t index) const {
    return wide ? static_cast<const float*>(values)[index] : float(static_cast<const T*>(values)[index]);
  }
  __device__ void store(int64_t index, float value) const {
    if (gradient && wide) static_cast<float*>(gradient)[index] = value;
    if (gradient && !wide) static_cast<T*>(gradient)[index] = T(value);
  }

  const void* values;
  void* gradient;
  bool wide;
  int64_t image = 0, channel = 0, pixel = 0;
};

}  // namespace trtconv::gradients
