#pragma once

#include "core/activation.h"

namespace trtconv {

template <int kKind>
__device__ float activated(float x, float alpha);

#define TRTCONV_DEFINE(kind, name, formula)                                   \
  template <>                                                                 \
  __device__ inline float activated<Activation::kind>(float x, float alpha) { \
    return formula;                                                           \
  }
TRTCONV_ACTIVATIONS(TRTCONV_DEFINE)
#undef TRTCONV_DEFINE

// Branches once for all values. The caller knows that the activation's kind is at most `kLast`.
template <int kLast = Activation::kKinds - 1, int kKind = 0, int kCount>
__device__ void activate(const Activation& activation, float (&values)[kCount]) {
  if (kKind == kLast || activation.kind == kKind) {
#pragma unroll
    for (float& value : values) value = activated<kKind>(value, activation.alpha);
  } else if constexpr (kKind < kLast) {
    activate<kLast, kKind + 1>(activation, values);
  }
}

}  // namespace trtconv
