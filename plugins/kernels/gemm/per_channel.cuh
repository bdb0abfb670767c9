// Applies what each channel has one of, such as a scale or a bias, to runs of eight accumulators.
#pragma once

#include "kernels/vector.cuh"

namespace trtconv::gemm {

using AccumulatorRun = float[kRunWidth];

__device__ inline void load_run(const float* source, AccumulatorRun& accumulators) {
  const float4 low = reinterpret_cast<const float4*>(source)[0], high = reinterpret_cast<const float4*>(source)[1];
  accumulators[0] = low.x, accumulators[1] = low.y, accumulators[2] = low.z, accumulators[3] = low.w;
  accumulators[4] = high.x, accumulators[5] = high.y, accumulators[6] = high.z, accumulators[7] = high.w;
}

// Calls `apply(value, that of its channel)` for each value, unless `all` is null.
template <int kRows, class Apply>
__device__ void per_channel(const float* all, int channel, int count, AccumulatorRun (&values)[kRows], Apply apply) {
  if (!all) return;
  AccumulatorRun operands;
  if (count == kRunWidth && channel % 4 == 0) {
    load_run(all + channel, operands);
  } else {
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) operands[i] = all[channel + min(i, count - 1)];
  }
#pragma unroll
  for (int i = 0; i < kRows * kRunWidth; ++i) apply(values[i / kRunWidth][i % kRunWidth], operands[i % kRunWidth]);
}

template <int kRows>
__device__ void scale_and_shift(const float* scale, const float* bias, int channel, int count,
                                AccumulatorRun (&values)[kRows]) {
  per_channel(scale, channel, count, values, [](float& value, float factor) { value *= factor; });
  per_channel(bias, channel, count, values, [](float& value, float addend) { value += addend; });
}

// value * scale + bias for an aligned run of eight channels. Either may be null.
class WholeAffine {
 public:
  __device__ WholeAffine(const float* scale, const float* bias, int channel) {
    if (scale) load_run(scale + channel, scale_);
    if (bias) load_run(bias + channel, bias_);
  }

  __device__ void operator()(AccumulatorRun& values) const {
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) values[i] = fmaf(values[i], scale_[i], bias_[i]);
  }

 private:
  AccumulatorRun scale_ = {1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f}, bias_ = {};
};

// Where an aligned run of two rows goes.
struct Target {
  int channel, pixels[2];
};

// Calls `apply(value, that of its channel)` for each value of every target, unless `all` is null.
template <int kRuns, class Apply>
__device__ void per_channel(const float* all, const Target (&targets)[kRuns], AccumulatorRun (&values)[kRuns][2],
                            Apply apply) {
  if (!all) return;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    AccumulatorRun operands;
    load_run(all + targets[run].channel, operands);
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) apply(values[run][0][i], operands[i]), apply(values[run][1][i], operands[i]);
  }
}

template <int kRuns>
__device__ void scale_and_shift(const float* scale, const float* bias, const Target (&targets)[kRuns],
                                AccumulatorRun (&values)[kRuns][2]) {
  per_channel(scale, targets, values, [](float& value, float factor) { value *= factor; });
  per_channel(bias, targets, values, [](float& value, float addend) { value += addend; });
}

}  // namespace trtconv::gemm
