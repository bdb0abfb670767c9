// The patches of serialised points. A place is a position in the sorted order.
#pragma once

#include "kernels/sites.cuh"

namespace trtconv::patch_attention {

// The places of its keys. A cloud's last patch reaches back into the one before it.
struct Patch {
  int first, end;
};

struct Patches {
  // The order is a tensor of the graph, so it is not trusted.
  __device__ int row(int place) const { return max(0, min(order[place], rows() - 1)); }

  // That of the query at this place. The later places of the patch are queries of it too.
  __device__ Patch of(int place) const {
    const int first = starts[cloud_of[place]], last = starts[cloud_of[place] + 1], length = min(*size, last - first);
    const int end = min(last, place - (place - first) % length + length);
    return {end - length, end};
  }

  RowCount rows;
  const int* order;
  int *cloud_of, *starts;  // By place, and by cloud with one more at the end.
  int *size, *clouds;      // One number each.
};

// `qkv` is [rows, 3, heads, width], and `output` [rows, heads, width].
template <class T>
struct Problem {
  enum Part { kQuery, kKey, kValue };

  __device__ const T* at(int row, Part part) const {
    return qkv + ((int64_t{row} * 3 + part) * heads + blockIdx.y) * width;
  }
  __device__ T* result(int row) const { return output + (int64_t{row} * heads + blockIdx.y) * width; }

  Patches patches;
  const T* qkv;
  T* output;
  int heads, width;
  float scale;
  const int* cells;    // [rows, 3], if there is a table.
  const float* table;  // [3, 2 * reach + 1, heads]
  int reach;
};

constexpr float kLog2E = 1.44269504f;

}  // namespace trtconv::patch_attention
