// The work around a convolution, where its kernel cannot do it. Each is one pass over the volume.
#include "kernels/launching.cuh"
#include "kernels/pixel_order.cuh"
#include "ops/fused_conv/parts.cuh"

namespace trtconv {
namespace fused_passes {

constexpr int kThreads = 256, kWarps = kThreads / 32, kWarpPixels = 8;
constexpr int kParts = 4, kWarpChannels = 32 * kParts;
static_assert(kWarps * kWarpChannels == Norm::kMostChannels);

// A team of warps holds all the channels of eight pixels. That reads and writes whole sectors in either layout.
template <class From, class T>
__global__ __launch_bounds__(kThreads) void channel_norm(const __grid_constant__ FeatureMap<From> input,
                                                         const __grid_constant__ gemm::FusedEpilogue<T> epilogue,
                                                         ChannelFactor factor_of, int pixel_count, int team) {
  pdl_wait();
  __shared__ float shares[kWarps][kWarpPixels];
  const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, member = warp % team;
  const int index = (blockIdx.x * (kWarps / team) + warp / team) * kWarpPixels + row;
  const int pixels[1] = {index < pixel_count ? index : -1};
  const auto channel = [&](int part) -> int { return (part * team + member) * 32 + threadIdx.x % 4 * kRunWidth; };
  const auto count = [&](int part) { return min(kRunWidth, input.channels - channel(part)); };

  gemm::AccumulatorRun values[kParts][1] = {};
  typename FeatureMap<From>::template Runs<1> loaded[kParts] = {};
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (count(part) <= 0) continue;
    if constexpr (std::is_same_v<From, T>) {
      loaded[part] = input.load_whole(pixels, channel(part));
    } else {
      const float* source = input.data + input.start_of(max(pixels[0], 0));
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) {
        const int64_t offset = int64_t{min(channel(part) + i, input.channels - 1)} * input.image_pixels.value();
        loaded[part].vectors[i / 4].words[i % 4] = __float_as_uint(__ldg(source + offset));
      }
    }
  }
  float squares = 0.f;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    loaded[part].keep_first(count(part));
    loaded[part].for_each([&](int, int i, float value) { values[part][0][i] = value, squares += value * value; });
  }
  squares = ChannelFactor::add_lanes(squares);
  if (team > 1) {
    if (threadIdx.x % 4 == 0) shares[warp][row] = squares;
    __syncthreads();
    squares = 0.f;
    for (int other = 0; other < team; ++other) squares += shares[warp - member + other][row];
  }
  const float factor = factor_of(squares);
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (count(part) <= 0) continue;
#pragma unroll
    for (float& value : values[part][0]) value *= factor;
    epilogue.store(channel(part), count(part), pixels, values[part]);
  }
}

// Between the layouts. Calls `body(pixels, channel, count)` for the runs of two pixels, which up to four lanes share.
template <class Body>
__global__ __launch_bounds__(kThreads) void convert(const __grid_constant__ Body body, int pixel_count, int channels,
                                                    int lanes) {
  pdl_wait();
  const int lane = threadIdx.x % 32, apart = 32 / lanes;
  const int first = (blockIdx.x * kWarps + threadIdx.x / 32) * 2 * apart + lane / lanes;
  const int pixels[2] = {first < pixel_count ? first : -1, first + apart < pixel_count ? first + apart : -1};
  for (int channel = lane % lanes * kRunWidth; channel < channels; channel += lanes * kRunWidth)
    body(pixels, channel, min(kRunWidth, channels - channel));
}

template <class Body>
void launch_convert(const Tensor& map, cudaStream_t stream, const Body& body) {
  const int channels = static_cast<int>(map.size(1)), pixels = static_cast<int>(map.size(0) * map.volume(2));
  const int lanes = channels <= kRunWidth ? 1 : channels <= 2 * kRunWidth ? 2 : 4;
  launch_kernel(convert<Body>, {block_count(pixels, 2 * kThreads / lanes), kThreads}, stream, body, pixels, channels,
                lanes);
}

template <class T>
struct Narrow {
  __device__ void operator()(const int (&pixels)[2], int channel, int count) const {
    gemm::AccumulatorRun values[2];
    input.load(pixels, channel, count, values);
    output.store_whole(pixels, channel, typename FeatureMap<T>::template Runs<2>(values));
  }

  FeatureMap<float> input;
  FeatureMap<T> output;
};

// The residual is linear FP32 as the output is, or has the input's type and layout.
template <class T>
struct Widen {
  explicit Widen(const FusedLaunch& launch)
      : input(launch.output()), output(launch.floats.output), activation(launch.floats.activation) {
    const Tensor& given = launch.floats.residual;
    if (given.type == DataType::kFloat) {
      float_residual = FeatureMap<float>(given);
    } else {
      residual = FeatureMap<T>(given);
    }
  }

  __device__ void operator()(const int (&pixels)[2], int channel, int count) const {
    gemm::AccumulatorRun values[2] = {};
    const auto add = [&](int row, int i, float value) { values[row][i] += value; };
    const auto run = input.load_whole(pixels, channel);
    if (float_residual.data) float_residual.load(pixels, channel, count, values);
    if (residual.data) residual.load_whole(pixels, channel).for_each(add);
    run.for_each(add);
    activate(activation, reinterpret_cast<float (&)[2 * kRunWidth]>(values));
    output.store(pixels, channel, count, values);
  }

  FeatureMap<T> input, residual;
  FeatureMap<float> float_residual, output;
  Activation activation;
};

// A thread takes one run of several pixels of an image, which share their part of a table.
template <class T>
struct Join {
  static constexpr int kPixels = 4;

  __device__ void operator()(int64_t index) const {
    const RunOrder::Item item = order(index);
    const auto [image, batch] = image_batches.divide(item.pixel);
    const int channel = item.run * kRunWidth, size = output.image_pixels.value();
    int targets[kPixels], nearest[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const int within = batch + i * image_batches.value();
      targets[i] = within < size ? image * size + within : -1;
      nearest[i] = repeats_edges ? source_pixel(max(targets[i], 0)) : targets[i];
    }
    const int source = channel >= norms[0].channels, own = channel - source * norms[0].channels;
    auto runs = sources[source].load_whole(nearest, own);
    if (const PendingNorm& norm = norms[source]; norm.table) norm.apply(norm.run(image, own), runs.vectors);
    output.store_whole(targets, channel, runs);
  }

  __device__ int source_pixel(int pixel) const {
    const Pixel place = pixels(pixel);
    int nearest = place.image;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      nearest = nearest * sizes[axis] + min(max(place.at[axis] - before[axis], 0), sizes[axis] - 1);
    return nearest;
  }

  FeatureMap<T> sources[2], output;
  PendingNorm norms[2];
  Divisor image_batches;
  RunOrder order;
  RasterOrder pixels;
  bool repeats_edges;
  int sizes[3], before[3];
};

}  // namespace fused_passes

void launch_channel_norm(const NormLaunch& norm, const Tensor& input, cudaStream_t stream) {
  using namespace fused_passes;
  int team = 1;
  while (team * kWarpChannels < input.size(1)) team *= 2;
  const int pixels = static_cast<int>(input.size(0) * input.volume(2));
  dispatch_dtype(HalfTypes{}, norm.output.type, [&](auto element) {
    using T = decltype(element);
    const auto launch_from = [&](auto from) {
      using From = decltype(from);
      launch_kernel(channel_norm<From, T>, {block_count(pixels, kWarps / team * kWarpPixels), fused_passes::kThreads},
                    stream, FeatureMap<From>(input), gemm::FusedEpilogue<T>(norm.fusion(), norm.output),
                    ChannelFactor{norm.epsilon, norm.floor}, pixels, team);
    };
    input.type == DataType::kFloat ? launch_from(0.f) : launch_from(element);
  });
}

void join_sources(const FusedLaunch& launch, const Attributes::Ints& edge_pads) {
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using Map = FeatureMap<decltype(element)>;
    const auto& [first, second] = launch.sources;
    using Join = fused_passes::Join<decltype(element)>;
    const int64_t batches = ceil_div<int64_t>(launch.input.volume(2), Join::kPixels);
    Join join = {{Map(first.features), Map(second.features)},
                 Map(launch.input),
                 {PendingNorm(first), PendingNorm(second)},
                 Divisor(batches),
                 RunOrder(launch.input.size(0) * batches, ceil_div(launch.group_channels, kRunWidth), true),
                 RasterOrder(launch.window.input),
                 !edge_pads.empty()};
    for (int axis = 0; axis < 3; ++axis) {
      join.sizes[axis] = static_cast<int>(first.features.size(2 + axis));
      join.before[axis] = edge_pads.empty() ? 0 : edge_pads[axis];
    }
    for_each(join.order.count(), launch.call.stream, join);
  });
}

void narrow_input(const Tensor& input, const Tensor& narrowed, cudaStream_t stream) {
  dispatch_dtype(HalfTypes{}, narrowed.type, [&](auto element) {
    using T = decltype(element);
    fused_passes::launch_convert(input, stream,
                                 fused_passes::Narrow<T>{FeatureMap<float>(input), FeatureMap<T>(narrowed)});
  });
}

void finish_in_passes(const FusedLaunch& launch, int slices) {
  if (!launch.floats.output) return launch.norm.run(launch.output(), launch.call.stream, slices);
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    fused_passes::launch_convert(launch.output(), launch.call.stream, fused_passes::Widen<T>(launch));
  });
}

}  // namespace trtconv
