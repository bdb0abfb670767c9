// Layers with one to four output channels: each input channel is convolved by itself, and 16 lanes add theirs up.
#include "ops/conv/strip.cuh"

namespace trtconv {
namespace {

constexpr int kLanes = 16, kMostOutputs = 4;

// Each round halves what a lane holds, and leaves it the sum of both lanes' values. Lane i ends with 2i and 2i + 1.
template <int kHeld, int kCount>
__device__ void add_across_lanes(float (&accumulators)[kCount]) {
  if constexpr (kHeld > 2) {
    const bool upper = threadIdx.x & (kHeld / 4);
#pragma unroll
    for (int i = 0; i < kHeld / 2; ++i) {
      const float kept = upper ? accumulators[i + kHeld / 2] : accumulators[i],
                  given = upper ? accumulators[i] : accumulators[i + kHeld / 2];
      accumulators[i] = kept + __shfl_xor_sync(~0u, given, kHeld / 4);
    }
    add_across_lanes<kHeld / 2>(accumulators);
  }
}

template <class T, class Layer>
__global__ __launch_bounds__(kStripThreads, 3) void thin_output(const __grid_constant__ Layer layer,
                                                                const __grid_constant__ gemm::FusedEpilogue<T> epilogue,
                                                                int channels, int outputs) {
  static_assert(Layer::kHeight * Layer::kWidth == 2 * kLanes);
  pdl_wait();
  const int64_t strip = (int64_t{blockIdx.x} * kStripThreads + threadIdx.x) / kLanes;
  const int lane = threadIdx.x % kLanes;
  const Pixel corner = layer.corner(static_cast<int>(min(strip, layer.count - 1)));
  gemm::AccumulatorRun results[2] = {};
#pragma unroll 1
  for (int output = 0; output < outputs; ++output) {
    float accumulators[2 * kLanes] = {};
#pragma unroll 1
    for (int channel = 2 * lane; channel < channels; channel += 2 * kLanes) {
      layer.convolve(corner, channel, output, [&](int y, int x, float2 value, float2 weight) {
        float& sum = accumulators[y * Layer::kWidth + x];
        sum = fmaf(value.y, weight.y, fmaf(value.x, weight.x, sum));
      });
    }
    add_across_lanes<2 * kLanes>(accumulators);
#pragma unroll
    for (int i = 0; i < kMostOutputs; ++i) {
      if (i == output) results[0][i] = accumulators[0], results[1][i] = accumulators[1];
    }
  }
  const int y = 2 * lane / Layer::kWidth, x = 2 * lane % Layer::kWidth;
  if (strip >= layer.count || corner.at[1] + y >= layer.g.output[1]) return;
  const int pixel = corner.index + y * layer.g.output[2] + x, left = layer.g.output[2] - corner.at[2] - x;
  epilogue.store(0, outputs, {left > 0 ? pixel : -1, left > 1 ? pixel + 1 : -1}, results);
}

template <class T, int kKernel>
bool try_kernel(const ConvLaunch& launch) {
  using Layer = Strips<T, kKernel, 1>;
  if (!Layer::suit(launch.window)) return false;
  const Layer layer(launch);
  // A long sum for few pixels needs the main loop's split-K.
  if (launch.group_channels > 8 * kLanes && layer.count < 2 * current_device().sm_count) return false;
  launch_kernel(thin_output<T, Layer>, {block_count(layer.count * kLanes, kStripThreads), kStripThreads},
                launch.call.stream, layer, gemm::FusedEpilogue<T>(launch.fusion, launch.output()),
                launch.group_channels, static_cast<int>(launch.output().size(1)));
  return true;
}

}  // namespace

bool try_thin_output(const ConvLaunch& launch) {
  // An odd count would bring the padding into the sum, and a small one leaves most lanes idle.
  if (launch.output().size(1) > kMostOutputs || launch.group_channels % 2 != 0 || launch.group_channels < kLanes)
    return false;
  bool launched = false;
  dispatch_dtype(ConvTypes{}, launch.input.type, [&](auto element) {
    launched = try_kernel<decltype(element), 3>(launch) || try_kernel<decltype(element), 5>(launch);
  });
  return launched;
}

}  // namespace trtconv
