// The usual epilogue policy.
//
// An epilogue gives `run(channel, count)`, which fetches what up to eight output channels need and returns a function
// of `(pixel, sums)` that finishes and stores them.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/feature_map.cuh"

namespace trtconv::gemm {

using Sums = float[kChannelAlignment];

template <class T>
class FusedEpilogue {
 public:
  FusedEpilogue(const Fusion& fusion, const Tensor& output)
      : scale_(fusion.scale.as<float>()),
        bias_(fusion.bias.as<float>()),
        residual_(fusion.residual),
        output_(output),
        activation_(fusion.activation) {}

  // Whether neighbouring threads should take neighbouring channels, or else neighbouring pixels.
  __device__ bool channels_last() const { return output_.channels_last; }

  __device__ auto run(int channel, int count) const {
    Sums scale, bias;
#pragma unroll
    for (int i = 0; i < kChannelAlignment; ++i) {
      scale[i] = scale_ && i < count ? __ldg(scale_ + channel + i) : 1.f;
      bias[i] = bias_ && i < count ? __ldg(bias_ + channel + i) : 0.f;
    }
    return [=](int pixel, Sums& values) {
#pragma unroll
      for (int i = 0; i < kChannelAlignment; ++i) values[i] = fmaf(values[i], scale[i], bias[i]);
      finish(pixel, channel, count, values);
    };
  }

  // Adds the residual, activates and stores.
  __device__ void finish(int pixel, int channel, int count, Sums& values) const {
    if (residual_.data) {
      Sums residual;
      residual_.load(pixel, channel, count, residual);
#pragma unroll
      for (int i = 0; i < kChannelAlignment; ++i) values[i] += residual[i];
    }
    activate(activation_, values);
    output_.store(pixel, channel, count, values);
  }

 private:
  const float* scale_;
  const float* bias_;
  FeatureMap<T> residual_, output_;
  Activation activation_;
};

}  // namespace trtconv::gemm
