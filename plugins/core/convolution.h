// What the convolutions have in common: packed weights, groups, and the work fused after the sum.
#pragma once

#include "core/activation.h"
#include "core/operator.h"
#include "core/window.h"

namespace trtconv {

// Of a masked layer that reads its inactive pixels from another tensor.
constexpr int kMostBackgroundTaps = 16;

// `activation(sum * scale + bias + residual)`. Each tensor may be absent.
struct Fusion {
  const Tensor& scale;
  const Tensor& bias;
  const Tensor& residual;
  Activation activation;

  void check(const Shape& output) const;
};

// For a spec: these inputs, a Fusion's three, and then `later`.
std::vector<Port> with_fusion(std::vector<Port> first, const std::vector<Port>& later = {});
// For a spec: these attributes and an Activation's.
std::vector<AttributeSpec> with_activation(std::vector<AttributeSpec> own);
// The same, after those that a Convolution reads.
std::vector<AttributeSpec> convolution_attributes(const std::vector<AttributeSpec>& own);

// Elements are addressed with 64 bits, and pixels with 32.
void require_countable_pixels(const Shape& shape);

// Weights arrive packed as [output channels, kernel..., input channels of a group padded to 8], with zero padding.
// If each channel is a group of its own and the operator says `depthwise`, they are [1, kernel..., channels padded to
// 8].
class Convolution {
 public:
  // From the window's attributes, `group` and `input_channels`.
  explicit Convolution(const Attributes& attributes, bool depthwise = false);

  int rank() const { return window_.rank(); }
  int groups() const { return groups_; }
  int input_channels() const { return input_channels_; }
  bool depthwise() const { return depthwise_; }
  Shape kernel(const Tensor& weight) const;
  Shape output_shape(const Tensor& input, const Tensor& weight) const;
  WindowGeometry geometry(const Tensor& input, const Tensor& weight, const Tensor& output) const;

 private:
  Window window_;
  int groups_;
  int input_channels_;
  bool depthwise_;
};

}  // namespace trtconv
