// The norm of a FusedConv or a FusedNorm.
#pragma once

#include "kernels/workspace.h"
#include "ops/group_norm/group_norm.h"

namespace trtconv {

// From the attributes `prefix + "activation"` and `prefix + "alpha"`.
Activation activation_named(const Attributes& attributes, const std::string& prefix);

// Only `build` makes these nodes, and an engine holds 16-bit volumes channels-last.
void require_engine_layouts(const Call& call);

// A channel norm gives `activation(x / max(sqrt(the sum of x * x over the channels + epsilon), floor) * scale + bias)`.
struct Norm {
  enum Kind { kNone, kGroup, kChannel };
  static constexpr int kMostChannels = 1024;  // Of a channel norm.

  // For a spec: these attributes, and a norm's.
  static std::vector<AttributeSpec> with_attributes(std::vector<AttributeSpec> own);
  // The last two of the node's outputs are the norm's table and its result.
  static Norm from(const Attributes& attributes);

  // Checks the input's shape, and what is applied to the result.
  void check(const Shape& input, const Tensor& scale, const Tensor& bias, const Tensor& residual) const;

  Kind kind = kNone;
  int groups = 1;
  float epsilon = 0, floor = 0;
  Activation activation = {};
};

struct NormLaunch : Norm {
  // Finds room for the moments, and for the table unless that is an output.
  void take_workspace(const Tensor& input, Scratch& scratch);
  // Whether a convolution should write the moments of `input` in so many slices. One block merges a group's.
  bool takes_moments(const Tensor& input, int64_t slices) const;
  // With `slices`, the moments are there already. `input` may be `output`.
  void run(const Tensor& input, cudaStream_t stream, int slices = 0) const;

  Fusion fusion() const { return {scale, bias, residual, activation}; }

  Tensor scale, bias, residual, table, output;
  Moments* moments = nullptr;
  int64_t most_slices = 0;
};

// `input` has the output's type, or is FP32.
void launch_channel_norm(const NormLaunch& norm, const Tensor& input, cudaStream_t stream);

}  // namespace trtconv
