// A kernel with a thread for each run of up to eight channels of each pixel.
#pragma once

#include "kernels/feature_map.cuh"
#include "kernels/launching.cuh"

namespace trtconv {

// Calls `body(pixel, channel, count)` on the device, in the order in which `map` lies in memory.
template <class Body>
void for_each_run(const Tensor& map, cudaStream_t stream, const Body& body) {
  const int channels = static_cast<int>(map.size(1));
  const RunOrder order(map.size(0) * map.volume(2), ceil_div(channels, kRunWidth),
                       map.channels_last() || map.volume(2) == 1);
  for_each(order.count(), stream, [=] __device__(int64_t index) {
    const RunOrder::Item item = order(index);
    const int channel = item.run * kRunWidth;
    body(item.pixel, channel, min(kRunWidth, channels - channel));
  });
}

}  // namespace trtconv
