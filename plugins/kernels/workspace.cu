#include <algorithm>

#include "kernels/device.h"
#include "kernels/feature_map.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/workspace.h"

namespace trtconv {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;

size_t channels_last_elements(const Tensor& tensor) {
  return tensor.shape.with(1, padded_channels(tensor.size(1))).volume().value();
}

size_t staged_bytes(const Tensor& input) {
  return input.channels_last() ? 0 : channels_last_elements(input) * size_of(input.type);
}

// A thread moves eight channels of one pixel. Reads are coalesced, and an FP32 write is a whole sector.
template <class T>
__global__ void to_channels_last(FeatureMap<T> source, FeatureMap<T> destination, int pixels) {
  const int64_t pixel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (pixel >= pixels) return;
  constexpr int kRun = FeatureMap<T>::kRun;
  for (int channel = (blockIdx.y * blockDim.y + threadIdx.y) * kRun; channel < source.channels;
       channel += gridDim.y * blockDim.y * kRun) {
    const int count = min(kRun, source.channels - channel);
    float values[kRun];
    source.load(pixel, channel, count, values);
    destination.store(pixel, channel, count, values);
  }
}

template <class T>
void transpose(const Tensor& source, const Tensor& destination, cudaStream_t stream) {
  const int pixels = static_cast<int>(source.size(0) * source.volume(2));
  const int runs = static_cast<int>(padded_channels(source.size(1)) / kChannelAlignment);
  const dim3 block(64, std::min(runs, 4));
  const dim3 grid(ceil_div<int>(pixels, block.x), std::min(ceil_div<int>(runs, block.y), 1024));
  to_channels_last<<<grid, block, 0, stream>>>(FeatureMap<T>(source), FeatureMap<T>(destination), pixels);
  check_launch();
}

}  // namespace

size_t convolution_workspace_bytes(const Tensor& input, const Tensor& output) {
  const size_t staged = staged_bytes(input);
  const size_t sums = std::min(gemm::kMaxSplits * channels_last_elements(output) * sizeof(float), 16 * kMebibyte);
  return std::max(staged, std::min(staged + sums, std::max(16 * kMebibyte, input.bytes() + output.bytes())));
}

StagedInput stage_input(const Tensor& input, const Call& call) {
  const size_t used = staged_bytes(input);
  StagedInput staged = {input, {static_cast<char*>(call.workspace) + used, call.workspace_bytes - used}};
  if (used == 0) return staged;
  staged.input.layout = Layout::kChannelsLast;
  staged.input.data = call.workspace;
  (input.type == DataType::kHalf ? transpose<__half> : transpose<float>)(input, staged.input, call.stream);
  return staged;
}

}  // namespace trtconv
