// Deformable layers in which each channel is a group of its own. They need no GEMM.
#include "ops/deform_conv/sampler.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 256, kLanes = 8, kChannels = kLanes * kRunWidth, kBlockPixels = 64;

// A block takes 64 channels, and eight lanes share a pixel. With `kShared`, those channels have one position, so each
// lane works out that of another tap.
template <class T, bool kShared>
__global__ __launch_bounds__(kThreads) void depthwise(const __grid_constant__ DeformSampler<T, 2> sampler,
                                                      const T* weights, int channels,
                                                      const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  constexpr int kSize = Vector<T>::kSize, kVectors = kRunWidth / kSize;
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
  const size_t bytes = size_t{kChannels} * launch.window.taps() * size_of(launch.input.type);
  if (!launch.allows_own_kernel() || launch.rank() != 2 || launch.groups != channels ||
      launch.weight.size(0) != channels || (span != channels && span % kRunWidth != 0) || bytes > 48 * 1024 ||
      channels > UINT16_MAX * kChannels)
    return false;
  dispatch_dtype(DeformConvTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const DeformSampler<T, 2> sampler(launch);
    const dim3 blocks(block_count(sampler.row_count, kBlockPixels), ceil_div(channels, kChannels));
    launch_kernel(span == channels || span % kChannels == 0 ? depthwise<T, true> : depthwise<T, false>,
                  {blocks, kThreads, bytes}, launch.call.stream, sampler, launch.weight.as<const T>(), channels,
                  gemm::FusedEpilogue<T>(launch.fusion, launch.call.outputs[0]));
  });
  return true;
}

}  // namespace trtconv
