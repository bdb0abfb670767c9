#pragma once

#include "core/convolution.h"

namespace trtconv {

// NaN stays NaN, as in PyTorch. GELU is long, so code that is unrolled far leaves it out.
template <bool kWithGelu = true, int kCount>
__device__ void activate(const Activation& activation, float (&values)[kCount]) {
  if (activation.kind == Activation::kNone) return;
  if (activation.kind == Activation::kRelu) {
#pragma unroll
    for (float& value : values) value = value < 0.f ? 0.f : value;
  } else if (!kWithGelu || activation.kind == Activation::kLeakyRelu) {
#pragma unroll
    for (float& value : values) value = value < 0.f ? value * activation.alpha : value;
  } else {
#pragma unroll
    for (float& value : values) value *= 0.5f + 0.5f * erff(value * 0.70710678f);
  }
}

}  // namespace trtconv
