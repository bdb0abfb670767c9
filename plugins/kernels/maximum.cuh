#pragma once

#include "kernels/map_runs.cuh"

namespace trtconv {

// The largest value of each of eight channels over some pixels, where NaN wins. Over none it is zero.
class RunMaximum {
 public:
  template <class T>
  __device__ void add(const FeatureMap<T>& map, int pixel, int channel, int count) {
    float values[kRunWidth];
    map.load(pixel, channel, count, values);
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) {
      if (empty_ || values[i] > largest[i] || isnan(values[i])) largest[i] = values[i];
    }
    empty_ = false;
  }

  float largest[kRunWidth] = {};

 private:
  bool empty_ = true;
};

}  // namespace trtconv
