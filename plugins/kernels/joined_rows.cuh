// The rows of one tensor, or of two side by side, read in runs of up to eight channels.
#pragma once

#include "core/rows.h"
#include "kernels/feature_map.cuh"

namespace trtconv {

// Checks the two, of which the second may be absent.
inline Shape joined_shape(const Tensor& first, const Tensor& second, const Tensor& count) {
  check_rows(first, count);
  if (!second) return first.shape;
  second.require_rank(2);
  second.require_shape({first.shape[0], second.shape[1]});
  return {first.shape[0], first.shape[1] + second.shape[1]};
}

template <class T>
class JoinedRows {
 public:
  JoinedRows(const Tensor& first, const Tensor& second) : first_(first), second_(second) {}

  __host__ __device__ int channels() const { return first_.channels + second_.channels; }

  // Values from `count` on are zero.
  __device__ void load(int row, int channel, int count, float (&values)[kRunWidth]) const {
    const int own = first_.channels - channel;
    if (own >= count) return first_.load(row, channel, count, values);
    if (own <= 0) return second_.load(row, -own, count, values);
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) {
      const T* source =
          i < own ? first_.data + first_.start_of(row) + channel : second_.data + second_.start_of(row) - own;
      values[i] = i < count ? float(source[i]) : 0.f;
    }
  }

 private:
  FeatureMap<T> first_, second_;
};

}  // namespace trtconv
