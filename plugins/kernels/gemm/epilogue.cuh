// The usual epilogue policy.
//
// An epilogue gives `place(pixel)`, which is worked out once for each row, and `store(channel, count, places,
// accumulators)`, which finishes up to eight channels of several rows. Few warps run it, so what it costs is its
// latency: it takes the rows together, and branches once for all of them. A negative pixel is skipped. Where
// `has_whole_runs()`, `store_whole` does the same for an aligned run of eight, and issues all its loads before it waits
// for one. Where it also `has_cheap_activation()`, `store_all` finishes all the runs that a thread holds, and branches
// once for all of those.
#pragma once

#include "core/convolution.h"
#include "kernels/activation.cuh"
#include "kernels/feature_map.cuh"
#include "kernels/gemm/per_channel.cuh"

namespace trtconv::gemm {

// `T` is the type of the output and the residual, which need not be that of the operands.
template <class T>
class FusedEpilogue {
 public:
  using Output = T;
  using Place = int;

  FusedEpilogue(const Fusion& fusion, const Tensor& output)
      : scale_(fusion.scale.as<float>()),
        bias_(fusion.bias.as<float>()),
        residual_(fusion.residual),
        output_(output),
        activation_(fusion.activation) {
    require_element<T>(output);
  }

  // Whether neighbouring threads should take neighbouring channels, or else neighbouring pixels.
  __device__ bool channels_last() const { return output_.channels_last; }
  __device__ Place place(int pixel) const { return pixel; }
  __host__ __device__ bool has_whole_runs() const {
    return output_.has_whole_runs() && (!residual_.data || residual_.has_whole_runs());
  }

  // Whether the activation's code is short enough to be repeated for every run.
  __device__ bool has_cheap_activation() const { return activation_.kind <= Activation::kLastCheap; }
  __device__ Target target(int channel, const int (&pixels)[2]) const { return {channel, {pixels[0], pixels[1]}}; }

  template <int kRuns>
  __device__ void store_all(const Target (&targets)[kRuns], AccumulatorRun (&values)[kRuns][2]) const {
    scale_and_shift(scale_, bias_, targets, values);
    finish_all(targets, values);
  }

  // `adjust(row, values)` comes between the bias and the residual.
  template <int kRows, class Adjust>
  __device__ void store_whole(int channel, const int (&pixels)[kRows], AccumulatorRun (&values)[kRows],
                              Adjust adjust) const {
    const WholeAffine affine(scale_, bias_, channel);
    typename FeatureMap<T>::template Runs<kRows> residual = {};
    if (residual_.data) residual = residual_.load_whole(pixels, channel);
#pragma unroll
    for (int row = 0; row < kRows; ++row) affine(values[row]), adjust(row, values[row]);
    if (residual_.data) residual.for_each([&](int row, int i, float value) { values[row][i] += value; });
    activate(activation_, reinterpret_cast<float (&)[kRows * kRunWidth]>(values));
    output_.store_whole(pixels, channel, {values});
  }
  template <int kRows>
  __device__ void store_whole(int channel, const int (&pixels)[kRows], AccumulatorRun (&values)[kRows]) const {
    store_whole(channel, pixels, values, [](int, AccumulatorRun&) {});
  }

  template <int kRows>
  __device__ void store(int channel, int count, const int (&pixels)[kRows], AccumulatorRun (&values)[kRows]) const {
    scale_and_shift(scale_, bias_, channel, count, values);
    finish(channel, count, pixels, values);
  }

  // Adds the residual, activates and stores.
  template <int kRows>
  __device__ void finish(int channel, int count, const int (&pixels)[kRows], AccumulatorRun (&values)[kRows]) const {
    auto& all = reinterpret_cast<float (&)[kRows * kRunWidth]>(values);
    if (residual_.data) {
      AccumulatorRun residual[kRows];
      residual_.load(pixels, channel, count, residual);
#pragma unroll
      for (int i = 0; i < kRows * kRunWidth; ++i) all[i] += residual[i / kRunWidth][i % kRunWidth];
    }
    activate(activation_, all);
    output_.store(pixels, channel, count, values);
  }

 protected:
  template <int kRuns>
  __device__ void finish_all(const Target (&targets)[kRuns], AccumulatorRun (&values)[kRuns][2]) const {
    if (residual_.data) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        residual_.load_whole(targets[run].pixels, targets[run].channel).for_each([&](int row, int i, float value) {
          values[run][row][i] += value;
        });
      }
    }
    activate<Activation::kLastCheap>(activation_, reinterpret_cast<float (&)[kRuns * 2 * kRunWidth]>(values));
#pragma unroll
    for (int run = 0; run < kRuns; ++run) output_.store_whole(targets[run].pixels, targets[run].channel, {values[run]});
  }

  const float* scale_;
  const float* bias_;
  FeatureMap<T> residual_, output_;
  Activation activation_;
};

}  // namespace trtconv::gemm
