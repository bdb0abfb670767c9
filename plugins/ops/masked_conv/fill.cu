// The inactive pixels get one value, with the residual and the activation.
//
// This runs on the few SMs that the main loop leaves idle, where its instructions are the limit. So a
// thread looks up one pixel, and takes many of its runs of channels.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/launching.cuh"
#include "ops/masked_conv/listed_pixels.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 256;

template <class T>
class Filler : gemm::FusedEpilogue<T> {
 public:
  static constexpr int kRuns = Vector<T>::kSize;  // The most that a thread takes.

  Filler(const MaskedConvLaunch& launch, int pixel_threads)
      : gemm::FusedEpilogue<T>(launch.fusion, launch.call.outputs[0]),
        value_(launch.fill),
        stride_(pixel_threads * kRunWidth) {}

  __device__ void operator()(int pixel, int first_channel) const {
    const int end = this->output_.channels;
    gemm::AccumulatorRun values[1];
    if (!this->has_whole_runs() || !this->has_cheap_activation()) {
#pragma unroll 1
      for (int channel = first_channel; channel < end; channel += stride_) {
#pragma unroll
        for (float& value : values[0]) value = value_;
        this->finish(channel, min(kRunWidth, end - channel), {pixel}, values);
      }
      return;
    }
    using Run = typename FeatureMap<T>::template Runs<1>;
    Run residuals[kRuns] = {}, result;
    if (this->residual_.data) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        residuals[run] = this->residual_.load_whole({pixel}, min(first_channel + run * stride_, end - kRunWidth));
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int channel = first_channel + run * stride_;
      if (channel >= end) return;
      if (run == 0 || this->residual_.data) {
        residuals[run].for_each([&](int, int i, float residual) { values[0][i] = value_ + residual; });
        activate<Activation::kLastCheap>(this->activation_, values[0]);
        result = values;
      }
      this->output_.store_whole({pixel}, channel, result);
    }
  }

 private:
  float value_;
  int stride_;
};

// It reads nothing that the main loop writes, so it starts without waiting for that. Its last block waits, so that
// whatever follows this kernel follows the main loop too.
template <class T>
__global__ __launch_bounds__(kThreads, 4) void fill_inactive(const __grid_constant__ ListedPixels pixels,
                                                             const __grid_constant__ Filler<T> filler,
                                                             const __grid_constant__ RunOrder order) {
  pdl_launch_dependents();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < order.count()) {
    const auto [row, run] = order(index);
    const int pixel = pixels.index(row);
    if (row >= pixels.count()) filler(pixel, run * kRunWidth);
  }
  if (blockIdx.x == gridDim.x - 1) pdl_wait();
}

}  // namespace

void fill_inactive_pixels(const MaskedConvLaunch& launch) {
  dispatch_dtype(MaskedConvTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const Tensor& output = launch.call.outputs[0];
    const int runs = ceil_div(static_cast<int>(output.size(1)), kRunWidth);
    // Eight threads write a whole line of the cache together.
    const int pixel_threads = std::min(runs, 8 * ceil_div(runs, 8 * Filler<T>::kRuns));
    const RunOrder order(output.size(0) * output.volume(2), pixel_threads, output.channels_last());
    launch_kernel(fill_inactive<T>, {block_count(order.count(), kThreads), kThreads}, launch.call.stream,
                  ListedPixels(launch), Filler<T>(launch, pixel_threads), order);
  });
}

}  // namespace trtconv
