// Any depthwise layer, plain or transposed: a thread gathers eight channels of one output pixel.
#include <numeric>

#include "kernels/gemm/epilogue.cuh"
#include "kernels/map_runs.cuh"
#include "kernels/pixel_order.cuh"
#include "ops/conv/conv.h"

namespace trtconv {

// The taps of one axis that reach an output: every `tap_step`-th, reading every `cell_step`-th input.
class AxisTaps {
 public:
  struct Range {
    int tap, cell, count;
  };

  AxisTaps() = default;
  AxisTaps(const WindowGeometry& g, int axis, bool transposed)
      : kernel_(g.kernel[axis]),
        size_(g.input[axis]),
        pad_(g.pad[axis]),
        dilation_(g.dilation[axis]),
        stride_(g.stride[axis]),
        transposed_(transposed) {
    const int common = std::gcd(g.stride[axis], dilation_);
    tap_step = Divisor(transposed ? g.stride[axis] / common : 1);
    cell_step = transposed ? -dilation_ / common : dilation_;
  }

  __device__ Range operator()(int output) const {
    if (!transposed_) return {0, output * stride_.value() - pad_, kernel_};
    // output + pad = cell * stride + tap * dilation
    for (int tap = 0, reach = output + pad_; tap < min(kernel_, tap_step.value()) && reach >= 0;
         ++tap, reach -= dilation_) {
      const auto [cell, rest] = stride_.divide(reach);
      if (rest == 0) return {tap, cell, tap_step.divide(kernel_ - 1 - tap).quotient + 1};
    }
    return {0, 0, 0};
  }
  __device__ bool holds(int cell) const { return static_cast<unsigned>(cell) < size_; }

  Divisor tap_step;
  int cell_step = 0;

 private:
  int kernel_ = 0, size_ = 0, pad_ = 0, dilation_ = 0;
  Divisor stride_;
  bool transposed_ = false;
};

template <class T>
void gather_depthwise(const ConvLaunch& launch, bool transposed) {
  constexpr int kVectors = kChannelAlignment / Vector<T>::kSize;
  const WindowGeometry g = launch.window;
  const VectorMap<T> input(launch.input), weights(launch.weight.data, g.taps(), padded_channels(launch.group_channels));
  const AxisTaps depth(g, 0, transposed), height(g, 1, transposed), width(g, 2, transposed);
  const RasterOrder pixels(g.output);
  const gemm::FusedEpilogue<T> epilogue(launch.fusion, launch.output());

  for_each_run(launch.output(), launch.call.stream, [=] __device__(int index, int channel, int count) {
    const Pixel pixel = pixels(index);
    const AxisTaps::Range zs = depth(pixel.at[0]), ys = height(pixel.at[1]), xs = width(pixel.at[2]);
    const uint32_t first = channel / Vector<T>::kSize;
    gemm::Sums sums[1] = {};
#pragma unroll 1
    for (int i = 0, z = zs.cell, u = zs.tap; i < zs.count; ++i, z += depth.cell_step, u += depth.tap_step.value()) {
#pragma unroll 1
      for (int j = 0, y = ys.cell, v = ys.tap; j < ys.count; ++j, y += height.cell_step, v += height.tap_step.value()) {
        if (!depth.holds(z) || !height.holds(y)) continue;
        const uint32_t line = ((pixel.image * g.input[0] + z) * g.input[1] + y) * g.input[2],
                       tap_line = (u * g.kernel[1] + v) * g.kernel[2];
#pragma unroll 1
        for (int k = 0, x = xs.cell, w = xs.tap; k < xs.count; ++k, x += width.cell_step, w += width.tap_step.value()) {
          if (!width.holds(x)) continue;
#pragma unroll
          for (int part = 0; part < kVectors; ++part) {
            const Vector<T> value = input.load((line + x) * input.pitch + first + part),
                            weight = weights.load((tap_line + w) * weights.pitch + first + part);
#pragma unroll
            for (int c = 0; c < Vector<T>::kSize; ++c) sums[0][part * Vector<T>::kSize + c] += value[c] * weight[c];
          }
        }
      }
    }
    epilogue.store(channel, count, {index}, sums);
  });
}

void launch_depthwise(const ConvLaunch& launch, bool transposed) {
  with_element(launch.input.type, [&](auto element) { gather_depthwise<decltype(element)>(launch, transposed); });
}

}  // namespace trtconv
