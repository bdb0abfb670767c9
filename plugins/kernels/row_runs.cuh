// A kernel with a thread for each run of up to eight channels of each real row.
#pragma once

#include "kernels/feature_map.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

// Calls `body(row, channel, count)` on the device. Rows past the count cost nothing.
template <class Body>
void for_each_row_run(const RowCount& rows, int channels, cudaStream_t stream, const Body& body) {
  const Divisor runs(ceil_div(channels, kRunWidth));
  for_each_counted(
      int64_t{rows.capacity} * runs.value(), stream, [=] __device__ { return rows() * runs.value(); },
      [=] __device__(int index) {
        const Divisor::Result place = runs.divide(index);
        const int channel = place.remainder * kRunWidth;
        body(place.quotient, channel, min(kRunWidth, channels - channel));
      });
}

}  // namespace trtconv
