// Bilinear and trilinear sampling of a channels-last map, with zero outside it.
//
// A sample always reads a block of cells inside the map, and gives weight zero to those that are not its corners. So
// loads need no checks, and no offset can lead one out of bounds.
#pragma once

#include "kernels/feature_map.cuh"

namespace trtconv {

// A map with one base address for each corner of a sample.
template <class T, int kRank>
struct SampledMap {
  static constexpr int kCorners = 1 << kRank;

  __host__ __device__ static int side(int corner, int axis) { return corner >> (kRank - 1 - axis) & 1; }

  SampledMap(const VectorMap<T>& map, const int* spatial_sizes) {
    for (int axis = 0; axis < kRank; ++axis) {
      sizes[axis] = spatial_sizes[axis];
      last_cells[axis] = std::max(sizes[axis] - 2, 0);
      has_next[axis] = sizes[axis] > 1;
    }
    for (int corner = 0; corner < kCorners; ++corner) {
      int64_t pixels = 0;
      for (int axis = 0; axis < kRank; ++axis)
        pixels = pixels * sizes[axis] + (sizes[axis] > 1 ? side(corner, axis) : 0);
      corners[corner] = map;
      corners[corner].data += pixels * map.pitch;
    }
  }

  VectorMap<T> corners[kCorners];
  int sizes[kRank], last_cells[kRank];
  float has_next[kRank];
};

template <class T, int kRank>
class Sample {
 public:
  using Map = SampledMap<T, kRank>;
  static constexpr int kCorners = Map::kCorners;

  Sample() = default;
  // At base + offset on each axis. `factor` scales the result. An infinite or NaN offset gives zero.
  __device__ Sample(const Map& map, int image, const int (&bases)[kRank], const float (&offsets)[kRank], float factor) {
    uint32_t pixel = image;
    float sides[kRank][2];
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      const int cell = static_cast<int>(static_cast<uint32_t>(bases[axis]) + __float2int_rd(offsets[axis]));
      const int first = max(0, min(cell, map.last_cells[axis]));
      // The integers cancel before the offset is added, so that a far-off base costs no accuracy.
      const float distance = offsets[axis] + static_cast<float>(bases[axis] - first);
      sides[axis][0] = __saturatef(1.f - fabsf(distance));
      sides[axis][1] = __saturatef(map.has_next[axis] - fabsf(distance - 1.f));
      pixel = pixel * map.sizes[axis] + first;
    }
    first_vector_ = pixel * map.corners[0].pitch;
    float weights[kWeightVectors * Vector<T>::kSize] = {};
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      weights[corner] = factor;
#pragma unroll
      for (int axis = 0; axis < kRank; ++axis) weights[corner] *= sides[axis][Map::side(corner, axis)];
    }
#pragma unroll
    for (int i = 0; i < kWeightVectors; ++i) weights_[i] = Vector<T>::from_floats(weights + i * Vector<T>::kSize);
  }

  // The sample that lane `lane` holds, in each group of `width` lanes.
  __device__ Sample from_lane(int lane, int width) const {
    Sample other = {};
    other.first_vector_ = __shfl_sync(~0u, first_vector_, lane, width);
#pragma unroll
    for (int i = 0; i < kCorners * sizeof(T) / 4; ++i) {
      other.weights_[i / 4].words[i % 4] = __shfl_sync(~0u, weights_[i / 4].words[i % 4], lane, width);
    }
    return other;
  }

  // In 2D and 16 bits, it fits into a vector.
  __device__ Vector<T> packed() const {
    static_assert(kCorners * sizeof(T) == 8);
    return {{weights_[0].words[0], weights_[0].words[1], first_vector_}};
  }
  __device__ explicit Sample(const Vector<T>& packed) : first_vector_(packed.words[2]), weights_{packed} {}

  // `vector` counts within a pixel.
  __device__ void load_corners(const Map& map, int vector, Vector<T> (&corners)[kCorners]) const {
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner)
      corners[corner] = map.corners[corner].load(first_vector_ + vector);
  }

  __device__ const T* corner(const Map& map, int which, int vector) const {
    return map.corners[which].address(first_vector_ + vector);
  }

  __device__ Vector<T> blend(const Vector<T> (&corners)[kCorners]) const {
    Vector<T> result = {};
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) result.add_scaled(weight(corner), corners[corner]);
    return result;
  }

  __device__ Vector<T> read(const Map& map, int vector) const {
    Vector<T> corners[kCorners];
    load_corners(map, vector, corners);
    return blend(corners);
  }

  // One channel alone.
  __device__ float read_channel(const Map& map, int channel) const {
    float result = 0.f;
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      result += float(weight(corner)) * float(map.corners[corner].address(first_vector_)[channel]);
    }
    return result;
  }

 private:
  static constexpr int kWeightVectors = (kCorners + Vector<T>::kSize - 1) / Vector<T>::kSize;

  __device__ T weight(int corner) const {
    return weights_[corner / Vector<T>::kSize].element(corner % Vector<T>::kSize);
  }

  uint32_t first_vector_;
  Vector<T> weights_[kWeightVectors];
};

// The cell at or before base + offset. Adding 1.5 * 2^23 leaves the offset's floor in the low bits. An offset of 2^22
// or more, or NaN, gives a cell as far off.
__device__ inline uint32_t split_offset(int base, float offset, float& fraction) {
  constexpr float kShift = 12582912.f;
  const float shifted = __fadd_rd(offset, kShift);
  fraction = __saturatef(offset - (shifted - kShift));
  return __float_as_uint(shifted) - __float_as_uint(kShift) + base;
}

// The largest size of an image that `split_offset` serves.
constexpr int kLargestSplitSide = 1 << 20;

// Between a cell's four corners, which lie in row-major order.
template <class T>
__device__ Vector<T> blend_bilinear(const Vector<T> (&corners)[4], float y_fraction, float x_fraction, float factor) {
  const float lower = factor * y_fraction, upper = factor - lower;
  const float upper_right = upper * x_fraction, lower_right = lower * x_fraction;
  const float all[8] = {upper - upper_right, upper_right, lower - lower_right, lower_right};
  const Vector<T> weights = Vector<T>::from_floats(all);
  Vector<T> result = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) result.add_scaled(weights.element(i), corners[i]);
  return result;
}

}  // namespace trtconv
