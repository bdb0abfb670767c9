// Bilinear and trilinear sampling of a channels-last map, with zero outside it.
#pragma once

#include "kernels/vector.cuh"

namespace trtconv {

// One axis of a position: the cell at or before it, and the weights of that cell and the next.
struct AxisSample {
  // The floor and the fraction come from the offset alone, so that a far-off base costs no accuracy.
  __device__ AxisSample(int base, float offset, int size) {
    const bool usable = fabsf(offset) < float(1 << 30);  // False for NaN too.
    const float whole = floorf(offset), fraction = offset - whole;
    cell = base + (usable ? static_cast<int>(whole) : 0);
    weights[0] = usable && static_cast<unsigned>(cell) < size ? 1.f - fraction : 0.f;
    weights[1] = usable && static_cast<unsigned>(cell + 1) < size ? fraction : 0.f;
  }
  AxisSample() = default;

  int cell;
  float weights[2];
};

// A corner whose weight is zero is never read, and every corner outside the map has that weight.
template <class T, int kRank>
class Sample {
 public:
  static constexpr int kCorners = 1 << kRank;

  Sample() = default;
  // `sizes` are the map's spatial sizes, and `factor` scales the result.
  __device__ Sample(int image, const AxisSample (&axes)[kRank], const int* sizes, float factor) {
    unsigned pixel = image;  // Wraps only where no corner is read.
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) pixel = pixel * sizes[axis] + axes[axis].cell;
    first_pixel_ = static_cast<int>(pixel);
    float weights[kWeightVectors * Vector<T>::kSize] = {};
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      float weight = 1.f;
#pragma unroll
      for (int axis = 0; axis < kRank; ++axis) weight *= axes[axis].weights[side(corner, axis)];
      weights[corner] = weight == 0.f ? 0.f : weight * factor;
    }
#pragma unroll
    for (int i = 0; i < kWeightVectors; ++i) weights_[i] = Vector<T>::from_floats(weights + i * Vector<T>::kSize);
  }

  // The sample that lane `lane` holds, in each group of `width` lanes.
  __device__ Sample from_lane(int lane, int width) const {
    Sample other = {};
    other.first_pixel_ = __shfl_sync(~0u, first_pixel_, lane, width);
#pragma unroll
    for (int i = 0; i < kCorners * sizeof(T) / 4; ++i) {
      other.weights_[i / 4].words[i % 4] = __shfl_sync(~0u, weights_[i / 4].words[i % 4], lane, width);
    }
    return other;
  }

  // `channels` points at the first pixel's. Pixels are `pitch` elements apart.
  __device__ void load_corners(const T* channels, int pitch, const int* sizes, Vector<T> (&corners)[kCorners]) const {
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      corners[corner] = {};
      if (used(corner)) corners[corner] = Vector<T>::load(channels + int64_t{pixel(corner, sizes)} * pitch);
    }
  }

  __device__ Vector<T> blend(const Vector<T> (&corners)[kCorners]) const {
    Vector<T> result = {};
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) result.add_scaled(weight(corner), corners[corner]);
    return result;
  }

  // One channel alone.
  __device__ float read_channel(const T* channel, int pitch, const int* sizes) const {
    float result = 0.f;
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      if (used(corner)) result += float(weight(corner)) * float(channel[int64_t{pixel(corner, sizes)} * pitch]);
    }
    return result;
  }

 private:
  static constexpr int kWeightVectors = (kCorners + Vector<T>::kSize - 1) / Vector<T>::kSize;

  __device__ static int side(int corner, int axis) { return corner >> (kRank - 1 - axis) & 1; }
  __device__ T weight(int corner) const { return weights_[corner / Vector<T>::kSize].element(corner % Vector<T>::kSize); }
  __device__ bool used(int corner) const { return weights_[corner / Vector<T>::kSize].any_bit(corner % Vector<T>::kSize); }
  __device__ int pixel(int corner, const int* sizes) const {
    int step = 0;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) step = step * sizes[axis] + side(corner, axis);
    return first_pixel_ + step;
  }

  int first_pixel_;
  Vector<T> weights_[kWeightVectors];
};

}  // namespace trtconv
