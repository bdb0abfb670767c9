// A FusedConv's attributes, and how a call becomes a FusedLaunch.
#pragma once

#include "ops/fused_conv/fused_conv.h"

namespace trtconv::fused_conv {

enum Input {
  kInput,
  kWeight,
  kScale,
  kBias,
  kResidual,
  kInputTable,
  kSecond,
  kSecondTable,
  kOutputScale,
  kOutputBias,
  kOutputResidual
};
enum Output { kOutput, kTable, kNormalised };

struct FusedLayer {
  explicit FusedLayer(const Attributes& attributes);

  bool repeats_edges() const;
  // The shape of the sources together, with their repeated edges.
  Tensor joined(const Tensors& in) const;
  size_t workspace_bytes(const Call& call) const;
  void launch(const Call& call) const;

  Convolution convolution;
  Attributes::Ints edge_pads;
  Norm norm;
  Activation activation, input_activation, second_activation;

 private:
  struct Buffers {
    Tensor input, output;  // Of the plain layer.
    NormLaunch norm;
  };

  Buffers take_buffers(const Call& call, Scratch& scratch) const;
};

}  // namespace trtconv::fused_conv
