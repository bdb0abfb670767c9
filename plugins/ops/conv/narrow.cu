// 2D layers in 16 bits with nine taps, 9 to 32 outputs and whole steps of channels.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/narrow_conv.cuh"
#include "ops/conv/conv.h"

namespace trtconv {
namespace {

template <class T>
struct StoreOutputs {
  template <class Tile>
  __device__ void apply(const NarrowConv<T>& conv, uint32_t memory, int first_row) const {
    constexpr int kRuns = Tile::kColumns / kRunWidth;
#pragma unroll 1
    for (int item = threadIdx.x; item < Tile::kRows * kRuns; item += Tile::kThreads) {
      const int row = item / kRuns, column = item % kRuns * kRunWidth;
      if (first_row + row >= conv.rows || column >= conv.columns) continue;
      gemm::AccumulatorRun sums[1];
#pragma unroll
      for (int i = 0; i < kRunWidth; i += 2) {
        const float2 pair = Tile::total(memory, row, column + i);
        sums[0][i] = pair.x, sums[0][i + 1] = pair.y;
      }
      const int pixel[1] = {conv.pixels(first_row + row).index};
      epilogue.store(column, min(kRunWidth, conv.columns - column), pixel, sums);
    }
  }

  gemm::FusedEpilogue<T> epilogue;
};

}  // namespace

bool try_narrow(const ConvLaunch& launch) {
  using Conv = NarrowConv<__half>;
  const Device device = current_device();
  const int64_t outputs = launch.output().size(1), rows = launch.output().volume() / outputs;
  if (!HalfTypes::contains(launch.input.type) || device.compute_capability < launch.call.precision.compute_capability ||
      launch.input.shape.rank() != 4 || outputs <= kRunWidth || outputs > 32 ||
      launch.window.taps() != Conv::kMostTaps || launch.group_channels % Conv::kStepChannels != 0)
    return false;
  // A long sum for few pixels needs the main loop's split-K.
  if (launch.group_channels > 384 && rows < 32 * device.sm_count) return false;
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const NarrowConv<T> conv(launch.input, launch.weight, launch.window);
    launch_narrow_conv(conv, conv.rows, StoreOutputs<T>{{launch.fusion, launch.output()}}, launch.call.stream);
  });
  return true;
}

}  // namespace trtconv
