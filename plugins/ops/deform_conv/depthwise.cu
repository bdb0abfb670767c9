// Deformable layers in which each channel is a group of its own. They need no GEMM.
#include "ops/deform_conv/sampler.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 256;

constexpr int block_pixels(int lanes) { return std::max(64, kThreads / lanes); }

// `kLanes` lanes share a pixel, and a block takes eight channels for each. With `kShared`, those channels have one
// position, so each lane works out that of another tap.
template <class T, int kLanes, bool kShared>
__global__ __launch_bounds__(kThreads) void depthwise(const __grid_constant__ DeformSampler<T, 2> sampler,
                                                      const T* weights, int channels,
                                                      const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  constexpr int kSize = Vector<T>::kSize, kVectors = kRunWidth / kSize;
  constexpr int kChannels = kLanes * kRunWidth, kBlockPixels = block_pixels(kLanes);
  pdl_wait();
  extern __shared__ uint4 filters[];  // [tap, channel]
  const int first_channel = blockIdx.y * kChannels, taps = sampler.taps;
  for (int i = threadIdx.x; i < taps * kChannels; i += kThreads) {
    const int channel = min(first_channel + i % kChannels, channels - 1);
    reinterpret_cast<T*>(filters)[i] = weights[(channel * taps + i / kChannels) * kChannelAlignment];
  }
  __syncthreads();

  const int lane = threadIdx.x % kLanes, wanted = first_channel + lane * kRunWidth;
  const int channel = wanted < channels ? wanted : first_channel;
#pragma unroll 1
  for (int turn = 0; turn < kBlockPixels; turn += kThreads / kLanes) {
    const int row = blockIdx.x * kBlockPixels + turn + threadIdx.x / kLanes;
    const Pixel pixel = sampler.pixels(min(row, sampler.row_count - 1));
    const auto locate = [&](int tap) {
      const gemm::KSlice slice = {min(tap, taps - 1)};
      return sampler.locate(pixel, slice, sampler.load_offsets(pixel, slice.tap, channel));
    };
    gemm::AccumulatorRun sums[1] = {};
    constexpr int kAtOnce = kShared ? kLanes : 3;
#pragma unroll 1
    for (int first = 0; first < taps; first += kAtOnce) {
      Sample<T, 2> own = {};
      if constexpr (kShared) own = locate(first + lane);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= taps) break;
        const Sample<T, 2> point = kShared ? own.from_lane(i, kLanes) : locate(first + i);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const Vector<T> value = point.read(sampler.input, channel / kSize + v);
          const uint4 words = filters[((first + i) * kLanes + lane) * kVectors + v];
          const Vector<T> filter = {{words.x, words.y, words.z, words.w}};
#pragma unroll
          for (int j = 0; j < kSize; ++j) sums[0][v * kSize + j] += value[j] * filter[j];
        }
      }
    }
    const int place[1] = {row < sampler.row_count && wanted < channels ? pixel.index : -1};
    epilogue.store(channel, min(kRunWidth, channels - channel), place, sums);
  }
}

}  // namespace

bool try_depthwise_kernel(const DeformConvLaunch& launch) {
  const int channels = launch.channels(), span = channels / launch.offset_groups;
  const auto shares = [&](int lanes) { return span == channels || span % (lanes * kRunWidth) == 0; };
  // Eight read whole lines of the cache, but no lane should idle or work out a position for nothing.
  const int runs = ceil_div(channels, kRunWidth);
  const int lanes = runs <= 2 ? runs : (runs - 1) % 8 < 4 || shares(4) != shares(8) ? 4 : 8;
  const size_t bytes = size_t{kRunWidth} * lanes * launch.window.taps() * size_of(launch.input.type);
  if (!launch.allows_own_kernel() || launch.rank() != 2 || launch.groups != channels ||
      launch.weight.size(0) != channels || (span != channels && span % kRunWidth != 0) || bytes > 48 * 1024 ||
      runs > UINT16_MAX)
    return false;
  dispatch_dtype(DeformConvTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const DeformSampler<T, 2> sampler(launch);
    const dim3 blocks(block_count(sampler.row_count, block_pixels(lanes)), ceil_div(runs, lanes));
    const auto kernel = lanes == 1   ? depthwise<T, 1, false>
                        : lanes == 2 ? depthwise<T, 2, false>
                        : lanes == 4 ? (shares(4) ? depthwise<T, 4, true> : depthwise<T, 4, false>)
                                     : (shares(8) ? depthwise<T, 8, true> : depthwise<T, 8, false>);
    launch_kernel(kernel, {blocks, kThreads, bytes}, launch.call.stream, sampler, launch.weight.as<const T>(), channels,
                  gemm::FusedEpilogue<T>(launch.fusion, launch.call.outputs[0]));
  });
  return true;
}

}  // namespace trtconv
