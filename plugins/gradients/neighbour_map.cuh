#pragma once

#include "core/error.h"
#include "core/tensor.h"
#include "kernels/integer.cuh"

namespace trtconv {

struct NeighbourMap {
  NeighbourMap(const Tensor& map, const Tensor& count, int64_t inputs)
      : sources(map.as<int>()), count(count.as<int>()), outputs(map.size(1)), inputs(inputs) {
    require(std::max(map.volume(), map.size(0) * inputs) <= INT32_MAX, "the map is too large for one launch");
  }
  __device__ int rows() const { return count ? min(*count, outputs.value()) : outputs.value(); }
  // Or -1.
  __device__ int source(int tap, int row) const {
    const int found = row < rows() ? sources[tap * outputs.value() + row] : -1;
    return found >= 0 && found < inputs ? found : -1;
  }

  const int *sources, *count;
  Divisor outputs;
  int inputs;
};

}  // namespace trtconv
