// The sites of a sparse tensor on the device.
#pragma once

#include "core/window.h"
#include "kernels/launching.cuh"
#include "kernels/workspace.h"

namespace trtconv {

// How many rows are real. The count is a tensor of the graph, so it is not trusted.
struct RowCount {
  RowCount(const Tensor& count, int64_t rows) : count(count.as<int>()), capacity(static_cast<int>(rows)) {}

  __device__ int operator()() const { return count ? max(0, min(*count, capacity)) : capacity; }

  const int* count;
  int capacity;
};

// A site in 2D has a depth of 0.
struct Site {
  int image, at[3];
};

struct Sites {
  Sites(const Tensor& coordinates, const Tensor& count)
      : data(coordinates.as<int>()), flat(coordinates.size(1) == 3), count(count, coordinates.size(0)) {}

  __device__ Site operator()(int row) const {
    if (flat) return {data[3 * row], {0, data[3 * row + 1], data[3 * row + 2]}};
    const int4 site = reinterpret_cast<const int4*>(data)[row];
    return {site.x, {site.y, site.z, site.w}};
  }
  __device__ void store(int row, const Site& site) const {
    if (flat) {
      data[3 * row] = site.image, data[3 * row + 1] = site.at[1], data[3 * row + 2] = site.at[2];
    } else {
      reinterpret_cast<int4*>(data)[row] = {site.image, site.at[0], site.at[1], site.at[2]};
    }
  }

  bool is_same(const Sites& other) const {
    return data == other.data && flat == other.flat && count.count == other.count.count &&
           count.capacity == other.count.capacity;
  }

  int* data;
  bool flat;
  RowCount count;
};

// Divides, and rounds down, any int.
__device__ inline int floor_divide(int n, const Divisor& divisor) {
  const int sign = n >> 31;
  return divisor.divide(n ^ sign).quotient ^ sign;
}

}  // namespace trtconv
