#include <algorithm>

#include "kernels/map_runs.cuh"
#include "kernels/workspace.h"

namespace trtconv {
namespace {

constexpr size_t kSplitBytes = size_t{16} << 20;
constexpr int kSide = 64;

int64_t staged_channels(const Tensor& input, int groups) {
  return groups == 1 ? input.size(1) : groups * padded_channels(input.size(1) / groups);
}

// A block moves 64 channels of 64 pixels through shared memory, so that its reads and its writes are both coalesced.
template <class T>
__global__ __launch_bounds__(256) void transpose(const FeatureMap<T> source, const FeatureMap<T> destination,
                                                 int pixels) {
  pdl_wait();
  constexpr int kSize = Vector<T>::kSize, kVectors = kSide / kSize;
  __shared__ uint4 tile[kSide][kVectors + 1];
  const int channel_tiles = ceil_div(source.channels, kSide);
  const int first_pixel = blockIdx.x / channel_tiles * kSide, first_channel = blockIdx.x % channel_tiles * kSide;
  const T* column = source.data + source.start_of(min(first_pixel + static_cast<int>(threadIdx.x) % kSide, pixels - 1));
#pragma unroll
  for (int vector = threadIdx.x / kSide, turn = 0; turn < kVectors / 4; vector += 4, ++turn) {
    alignas(16) T values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int channel = first_channel + vector * kSize + i;
      values[i] = channel < source.channels ? column[int64_t{channel} * source.channel_stride()] : T(0.f);
    }
    tile[threadIdx.x % kSide][vector] = *reinterpret_cast<const uint4*>(values);
  }
  __syncthreads();
  const int vector = threadIdx.x % kVectors, channel = first_channel + vector * kSize;
  if (channel >= destination.pitch) return;
  for (int row = threadIdx.x / kVectors; row < kSide && first_pixel + row < pixels; row += 256 / kVectors) {
    *reinterpret_cast<uint4*>(destination.data + destination.start_of(first_pixel + row) + channel) = tile[row][vector];
  }
}

template <class T>
void copy_channels_last(const Tensor& input, const Tensor& staged, int groups, cudaStream_t stream) {
  const FeatureMap<T> source(input), destination(staged);
  if (staged.size(1) == input.size(1) && input.size(1) > kChannelAlignment && input.volume(2) > 1) {
    const int64_t pixels = input.size(0) * input.volume(2);
    const unsigned blocks = block_count(ceil_div<int64_t>(pixels, kSide) * ceil_div(source.channels, kSide), 1);
    return launch_kernel(transpose<T>, {blocks, 256}, stream, source, destination, static_cast<int>(pixels));
  }
  const int group_channels = source.channels / groups;
  const Divisor group_pitch(padded_channels(group_channels));
  for_each_run(staged, stream, [=] __device__(int pixel, int channel, int count) {
    const auto [group, within] = group_pitch.divide(channel);
    float values[kRunWidth];
    source.load(pixel, group * group_channels + within, min(count, group_channels - within), values);
    destination.store(pixel, channel, count, values);
  });
}

}  // namespace

size_t staged_bytes(const Tensor& input, int groups) {
  const int64_t channels = staged_channels(input, groups);
  Scratch scratch;
  if (!input.channels_last() || channels != input.size(1)) {
    scratch.take<char>(input.shape.with(1, padded_channels(channels)).volume().value() * size_of(input.type));
  }
  return scratch.used();
}

size_t convolution_workspace_bytes(const Tensor& input, const Tensor& output, int groups) {
  const size_t staged = staged_bytes(input, groups);
  return std::max(staged, std::min(staged + kSplitBytes, std::max(kSplitBytes, input.bytes() + output.bytes())));
}

Tensor stage_input(const Tensor& input, Scratch& scratch, cudaStream_t stream, int groups) {
  Tensor staged = input;
  staged.shape = input.shape.with(1, staged_channels(input, groups));
  staged.layout = Layout::kChannelsLast;
  if (const size_t bytes = staged_bytes(input, groups)) {
    staged.data = scratch.take<char>(bytes);
    dispatch_dtype(FloatTypes{}, input.type,
                   [&](auto element) { copy_channels_last<decltype(element)>(input, staged, groups, stream); });
  }
  return staged;
}

}  // namespace trtconv
