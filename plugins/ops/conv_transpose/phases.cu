#include "kernels/window_loader.cuh"
#include "ops/conv_transpose/conv_transpose.h"

namespace trtconv {
namespace {

// The plain convolution whose outputs are the q that some output of the transposed layer has.
WindowGeometry phase_window(const WindowGeometry& transposed) {
  WindowGeometry g = transposed;
  for (int axis = 0; axis < 3; ++axis) {
    const int stride = transposed.stride[axis], first = transposed.pad[axis] / stride;
    g.kernel[axis] = static_cast<int>(phase_taps(g.kernel[axis], stride, g.dilation[axis]));
    if (stride > 1) g.dilation[axis] = 1;
    g.stride[axis] = 1;
    g.pad[axis] = (g.kernel[axis] - 1) * g.dilation[axis] - first;
    g.output[axis] = (transposed.output[axis] - 1 + transposed.pad[axis]) / stride - first + 1;
  }
  return g;
}

// Sends each phase's columns to that phase's pixel.
template <class T>
class PhaseEpilogue {
 public:
  PhaseEpilogue(const ConvLaunch& launch, const WindowGeometry& plain)
      : fused_(launch.fusion, launch.output()),
        g_(launch.window),
        rows_(plain.output),
        phases_(launch.window.stride),
        group_channels_(static_cast<int>(launch.output().size(1) / launch.groups)),
        phase_columns_(padded_channels(group_channels_)) {
    for (int axis = 0; axis < 3; ++axis) g_.pad[axis] %= g_.stride[axis];
  }

  __device__ bool channels_last() const { return fused_.channels_last(); }

  __device__ auto run(int column, int) const {
    const auto [group_and_phase, channel] = phase_columns_.divide(column);
    const Pixel phase = phases_(group_and_phase);  // Its "image" is the group.
    const auto store = fused_.run(phase.image * group_channels_ + channel, min(kChannelAlignment, group_channels_ - channel));
    return [=](int row, gemm::Sums& values) {
      const Pixel q = rows_(row);
      uint32_t pixel = q.image;
      bool inside = true;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const uint32_t at = q.at[axis] * g_.stride[axis] + phase.at[axis] - g_.pad[axis];
        inside &= at < g_.output[axis];
        pixel = pixel * g_.output[axis] + at;
      }
      if (inside) store(pixel, values);
    };
  }

 private:
  gemm::FusedEpilogue<T> fused_;
  WindowGeometry g_;
  RasterOrder rows_, phases_;
  int group_channels_;
  Divisor phase_columns_;
};

}  // namespace

void launch_phases(const ConvLaunch& launch) {
  with_element(launch.input.type, [&](auto element) {
    using T = decltype(element);
    const WindowGeometry plain = phase_window(launch.window);
    const AllPixels pixels(plain, launch.input.size(0));
    gemm::launch(WindowLoader<T, AllPixels>(launch.input, launch.groups, plain, pixels), PhaseEpilogue<T>(launch, plain),
                 {launch.call, launch.weight, launch.groups, launch.group_channels, pixels.count(), launch.scratch});
  });
}

}  // namespace trtconv
