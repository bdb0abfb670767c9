// The table of activations. python/trtconv/operators/activations.py is its twin.
#pragma once

#include "core/attributes.h"

// Each one's name, and its formula on the device in `x` and `alpha`. NaN stays NaN, as in PyTorch.
#define TRTCONV_ACTIVATIONS(X)                                \
  X(kNone, "none", x)                                         \
  X(kRelu, "relu", x < 0.f ? 0.f : x)                         \
  X(kLeakyRelu, "leaky_relu", x < 0.f ? x * alpha : x)        \
  X(kGelu, "gelu", (0.5f + 0.5f * erff(x * 0.70710678f)) * x) \
  X(kSilu, "silu", __fdividef(x, 1.f + __expf(-x)))

namespace trtconv {

struct Activation {
#define TRTCONV_KIND(kind, name, formula) kind,
  enum Kind { TRTCONV_ACTIVATIONS(TRTCONV_KIND) kKinds };
#undef TRTCONV_KIND
  // Up to this one they take an instruction or two, so that code which is unrolled far can hold them.
  static constexpr Kind kLastCheap = kLeakyRelu;

  // From the attributes `activation` and `alpha`.
  static Activation from(const Attributes& attributes) {
#define TRTCONV_NAME(kind, name, formula) name,
    const int kind = attributes.choice("activation", {TRTCONV_ACTIVATIONS(TRTCONV_NAME)});
#undef TRTCONV_NAME
    return {static_cast<Kind>(kind), attributes.real("alpha")};
  }

  Kind kind;
  float alpha;
};

}  // namespace trtconv
