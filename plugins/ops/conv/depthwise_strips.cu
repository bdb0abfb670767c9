// The usual depthwise layers.
#include "ops/conv/strip.cuh"

namespace trtconv {
namespace {

// The usual epilogue, for two channels of a line of pixels.
template <class T>
struct PairEpilogue {
  explicit PairEpilogue(const ConvLaunch& launch)
      : scale(launch.fusion.scale.as<float>()),
        bias(launch.fusion.bias.as<float>()),
        residual(launch.fusion.residual),
        output(launch.output()),
        activation(launch.fusion.activation) {}

  __device__ float2 per_channel(const float* values, int channel, float absent) const {
    return {values && channel < output.channels ? values[channel] : absent,
            values && channel + 1 < output.channels ? values[channel + 1] : absent};
  }

  // Calls `visit(i, address)` for each of the line's 2 * `width` values.
  template <int kCount, class Visit>
  __device__ static void each_scalar(const FeatureMap<T>& map, int pixel, int channel, int width, Visit visit) {
    T* first = map.data + map.start_of(pixel) + int64_t{channel} * map.channel_stride();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 2 < width && channel + i % 2 < map.channels) visit(i, first + i / 2 + i % 2 * map.channel_stride());
    }
  }

  template <int kCount>
  __device__ void store(int pixel, int channel, int width, float2 factor, float2 addend,
                        float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = i % 2 ? fmaf(values[i], factor.y, addend.y) : fmaf(values[i], factor.x, addend.x);
    if (residual.data && residual.channels_last) {
      const T* line = residual.data + int64_t{pixel} * residual.pitch + channel;
#pragma unroll
      for (int x = 0; x < kCount / 2; ++x) {
        const float2 pair = ChannelPair<T>::load(line + int64_t{x} * residual.pitch, x < width);
        values[2 * x] += pair.x, values[2 * x + 1] += pair.y;
      }
    } else if (residual.data) {
      each_scalar<kCount>(residual, pixel, channel, width,
                          [&](int i, const T* address) { values[i] += float(*address); });
    }
    activate(activation, values);
    if (!output.channels_last)
      return each_scalar<kCount>(output, pixel, channel, width, [&](int i, T* address) { *address = T(values[i]); });
    if (channel + 1 >= output.channels) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = channel + i % 2 < output.channels ? values[i] : 0.f;
    }
    T* line = output.data + int64_t{pixel} * output.pitch + channel;
#pragma unroll
    for (int x = 0; x < kCount / 2; ++x) {
      if (x < width)
        *reinterpret_cast<ChannelPair<T>*>(line + int64_t{x} * output.pitch) = {T(values[2 * x]), T(values[2 * x + 1])};
    }
  }

  const float *scale, *bias;
  FeatureMap<T> residual, output;
  Activation activation;
};

template <class T, class Layer>
__global__ __launch_bounds__(kStripThreads, 3) void depthwise_strips(const __grid_constant__ Layer layer,
                                                                     const __grid_constant__ RunOrder order,
                                                                     const __grid_constant__ PairEpilogue<T> epilogue) {
  pdl_wait();
  const int64_t index = int64_t{blockIdx.x} * kStripThreads + threadIdx.x;
  if (index >= order.count()) return;
  const RunOrder::Item item = order(index);
  const Pixel corner = layer.corner(item.pixel);
  const int channel = 2 * item.run;
  float accumulators[Layer::kHeight][2 * Layer::kWidth] = {};
  layer.convolve(corner, channel, 0, [&](int y, int x, float2 value, float2 weight) {
    accumulators[y][2 * x] += value.x * weight.x, accumulators[y][2 * x + 1] += value.y * weight.y;
  });
  const float2 factor = epilogue.per_channel(epilogue.scale, channel, 1.f),
               addend = epilogue.per_channel(epilogue.bias, channel, 0.f);
  const int width = layer.g.output[2], lines = min(Layer::kHeight, layer.g.output[1] - corner.at[1]);
  // The lines move up through the registers, so that the epilogue's code exists once.
#pragma unroll 1
  for (int y = 0; y < lines; ++y) {
    epilogue.store(corner.index + y * width, channel, width - corner.at[2], factor, addend, accumulators[0]);
#pragma unroll
    for (int i = 0; i < (Layer::kHeight - 1) * 2 * Layer::kWidth; ++i)
      accumulators[i / (2 * Layer::kWidth)][i % (2 * Layer::kWidth)] =
          accumulators[i / (2 * Layer::kWidth) + 1][i % (2 * Layer::kWidth)];
  }
}

template <class T, int kKernel, int kStride>
bool try_strips(const ConvLaunch& launch) {
  using Layer = Strips<T, kKernel, kStride>;
  if (!Layer::suit(launch.window)) return false;
  const Layer layer(launch);
  const RunOrder order(layer.count, layer.pitch / 2, true);
  launch_kernel(depthwise_strips<T, Layer>, {block_count(order.count(), kStripThreads), kStripThreads},
                launch.call.stream, layer, order, PairEpilogue<T>(launch));
  return true;
}

}  // namespace

bool try_depthwise_strips(const ConvLaunch& launch) {
  bool launched = false;
  dispatch_dtype(ConvTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    launched = try_strips<T, 3, 1>(launch) || try_strips<T, 3, 2>(launch) || try_strips<T, 5, 1>(launch) ||
               try_strips<T, 5, 2>(launch) || try_strips<T, 7, 1>(launch);
  });
  return launched;
}

}  // namespace trtconv
