// The parts of a group norm that other kernels take on.
#pragma once

#include "kernels/gemm/per_channel.cuh"
#include "ops/group_norm/group_norm.h"

namespace trtconv {

// Merges what a group of threads holds. `each(visit)` visits a thread's own, and `add(value)` sums over the group.
template <class Each, class Add>
__device__ Moments merge_moments(Each each, Add add) {
  float count = 0.f, sum = 0.f, squares = 0.f;
  each([&](const Moments& part) { count += part.count, sum += part.count * part.mean; });
  count = add(count);
  const float mean = add(sum) / max(count, 1.f);
  each([&](const Moments& part) { squares += part.squares + part.count * (part.mean - mean) * (part.mean - mean); });
  return {count, mean, add(squares)};
}

// What a table holds for an aligned run of eight channels.
class TableRun {
 public:
  TableRun() = default;
  __device__ TableRun(const float* table, int pitch, int image, int channel) {
#pragma unroll
    for (int row = 0; row < kTableRowCount; ++row)
      gemm::load_run(table + (int64_t{image} * kTableRowCount + row) * pitch + channel, rows_[row]);
  }

  __device__ float operator()(int i, float x) const {
    return fmaf(x - rows_[kMeanRow][i], rows_[kFactorRow][i], rows_[kBiasRow][i]);
  }

 private:
  gemm::AccumulatorRun rows_[kTableRowCount];
};

}  // namespace trtconv
