// The GEMM's rows are the active pixels, and a second kernel fills the others.
#include "kernels/window_loader.cuh"
#include "ops/masked_conv/masked_conv.h"

namespace trtconv {

// The rows from `count()` on are the inactive pixels. A list is a tensor of the graph, so it is not trusted.
struct ListedPixels {
  static constexpr bool kOnDevice = true;

  explicit ListedPixels(const MaskedConvLaunch& launch)
      : list(launch.pixels.as<int>()),
        active(launch.count.as<int>()),
        size(static_cast<int>(launch.pixels.volume())),
        images(launch.input.size(0) / launch.pixels.size(0)),
        order(launch.window.output) {}

  __device__ int count() const { return max(0, min(*active, size)) * images.value(); }
  __device__ int index(int row) const {
    const auto [entry, image] = images.divide(row);
    return image * size + min(static_cast<unsigned>(list[entry]), size - 1u);
  }
  __device__ Pixel operator()(int row) const { return order(index(row)); }

  const int *list, *active;
  int size;
  Divisor images;  // That share one mask.
  RasterOrder order;
};

template <class T>
class MaskedEpilogue : public gemm::FusedEpilogue<T> {
 public:
  explicit MaskedEpilogue(const MaskedConvLaunch& launch)
      : gemm::FusedEpilogue<T>(launch.fusion, launch.call.outputs[0]),
        mean_(launch.norm.mean.as<float>()),
        rstd_(launch.norm.rstd.as<float>()),
        gamma_(launch.norm.gamma.as<float>()),
        beta_(launch.norm.beta.as<float>()),
        norm_groups_(mean_ ? static_cast<int>(launch.norm.mean.size(1)) : 1),
        group_channels_(launch.call.outputs[0].size(1) / norm_groups_) {}

  __device__ auto run(int channel, int count) const {
    const auto scale = this->scaling(channel, count);
    return [=](int pixel, gemm::Sums& values) {
      scale(values);
      if (mean_) normalise(pixel, channel, count, values);
      this->finish(pixel, channel, count, values);
    };
  }

 private:
  __device__ void normalise(int pixel, int channel, int count, gemm::Sums& values) const {
    const int first = this->output_.image_pixels.divide(pixel).quotient * norm_groups_;
    gemm::Sums factors;
    gemm::load_per_channel(gamma_, channel, count, 1.f, factors);
#pragma unroll
    for (int i = 0; i < kChannelAlignment; ++i) {
      const int group = first + group_channels_.divide(channel + min(i, count - 1)).quotient;
      values[i] = (values[i] - mean_[group]) * rstd_[group] * factors[i];
    }
    gemm::load_per_channel(beta_, channel, count, 0.f, factors);
#pragma unroll
    for (int i = 0; i < kChannelAlignment; ++i) values[i] += factors[i];
  }

  const float *mean_, *rstd_, *gamma_, *beta_;
  int norm_groups_;
  Divisor group_channels_;
};

constexpr int kFillThreads = 256, kFillTurns = 4;

// It reads nothing that the main loop writes, so it starts without waiting for that. Its last block waits, so that
// whatever follows this kernel follows the main loop too.
template <class T>
__global__ __launch_bounds__(kFillThreads) void fill_inactive(const __grid_constant__ ListedPixels pixels, const __grid_constant__ gemm::FusedEpilogue<T> epilogue,
                              const __grid_constant__ RunOrder order, int channels, float fill) {
  let_later_kernels_start();
  const int active = pixels.count();
  RunOrder::Item items[kFillTurns];
#pragma unroll
  for (int turn = 0; turn < kFillTurns; ++turn) {
    const int64_t index = (int64_t{blockIdx.x} * kFillTurns + turn) * kFillThreads + threadIdx.x;
    items[turn] = order(min(index, order.count() - 1));
    items[turn].pixel = index < order.count() && items[turn].pixel >= active ? pixels.index(items[turn].pixel) : -1;
  }
#pragma unroll
  for (const auto [pixel, run] : items) {
    gemm::Sums values = {fill, fill, fill, fill, fill, fill, fill, fill};
    if (pixel >= 0) epilogue.finish(pixel, run * kChannelAlignment, min(kChannelAlignment, channels - run * kChannelAlignment), values);
  }
  if (blockIdx.x == gridDim.x - 1) await_earlier_kernels();
}

void launch_masked_conv(const MaskedConvLaunch& launch) {
  with_element(launch.input.type, [&](auto element) {
    using T = decltype(element);
    const Tensor& output = launch.call.outputs[0];
    const int rows = static_cast<int>(output.size(0) * output.volume(2)), channels = static_cast<int>(output.size(1));
    const ListedPixels pixels(launch);
    const MaskedEpilogue<T> epilogue(launch);
    const auto fill = [&] {
      const RunOrder order(rows, ceil_div(channels, kChannelAlignment), output.channels_last());
      launch_kernel(fill_inactive<T>, {block_count(order.count(), kFillThreads * kFillTurns), kFillThreads}, launch.call.stream, pixels,
                    static_cast<const gemm::FusedEpilogue<T>&>(epilogue), order, channels, launch.fill);
    };
    // The tile is chosen for masks as sparse as those that make this operator worth using.
    gemm::launch(WindowLoader<T, ListedPixels>(launch.input, launch.groups, launch.window, pixels), epilogue,
                 {launch.call, launch.weight, launch.groups, launch.group_channels, rows, launch.scratch, ceil_div(rows, 6), fill});
  });
}

}  // namespace trtconv
