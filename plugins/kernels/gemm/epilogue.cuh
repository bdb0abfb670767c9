// The usual epilogue policy.
//
// An epilogue gives `run(channel, count)`, which fetches what up to eight output channels need and returns a function
// of `(pixel, sums)` that finishes and stores them.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/feature_map.cuh"

namespace trtconv::gemm {

using Sums = float[kChannelAlignment];

__device__ inline void load_sums(const float* source, Sums& sums) {
  const float4 low = reinterpret_cast<const float4*>(source)[0], high = reinterpret_cast<const float4*>(source)[1];
  sums[0] = low.x, sums[1] = low.y, sums[2] = low.z, sums[3] = low.w;
  sums[4] = high.x, sums[5] = high.y, sums[6] = high.z, sums[7] = high.w;
}

// Up to eight of a layer's factors or addends, or `absent` if it has none.
__device__ inline void load_per_channel(const float* all, int channel, int count, float absent, Sums& values) {
  if (all && count == kChannelAlignment && channel % 4 == 0) return load_sums(all + channel, values);
#pragma unroll
  for (int i = 0; i < kChannelAlignment; ++i) values[i] = all && i < count ? all[channel + i] : absent;
}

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
    const auto scale = scaling(channel, count);
    return [=](int pixel, Sums& values) {
      scale(values);
      finish(pixel, channel, count, values);
    };
  }

  __device__ auto scaling(int channel, int count) const {
    Sums scale, bias;
    load_per_channel(scale_, channel, count, 1.f, scale);
    load_per_channel(bias_, channel, count, 0.f, bias);
    return [=](Sums& values) {
#pragma unroll
      for (int i = 0; i < kChannelAlignment; ++i) values[i] = fmaf(values[i], scale[i], bias[i]);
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

 protected:
  const float* scale_;
  const float* bias_;
  FeatureMap<T> residual_, output_;
  Activation activation_;
};

}  // namespace trtconv::gemm
