#include "core/convolution.h"

#include <limits>

namespace trtconv {

void require_countable_pixels(const Shape& shape) {
  const Dim pixels = shape.with(1, 1).volume();
  require(!pixels.known() || pixels.value() < std::numeric_limits<int32_t>::max() - 1024, "a tensor of shape ", shape,
          " has 2^31 pixels or more. Split the batch");
}

std::vector<Port> with_fusion(std::vector<Port> first, const std::vector<Port>& later) {
  first.insert(first.end(),
               {{"scale", Role::kFloats, true}, {"bias", Role::kFloats, true}, {"residual", Role::kFeatures, true}});
  first.insert(first.end(), later.begin(), later.end());
  return first;
}

std::vector<AttributeSpec> with_activation(std::vector<AttributeSpec> own) {
  own.emplace_back("activation", "none");
  own.emplace_back("alpha", 0.f);
  return own;
}

std::vector<AttributeSpec> convolution_attributes(const std::vector<AttributeSpec>& own) {
  std::vector<AttributeSpec> all = {"strides", "pads", "dilations", {"group", 1}, "input_channels"};
  all.insert(all.end(), own.begin(), own.end());
  return with_activation(all);
}

void Fusion::check(const Shape& output) const {
  scale.require_shape({output[1]});
  bias.require_shape({output[1]});
  residual.require_shape(output);
}

Convolution::Convolution(const Attributes& attributes, bool depthwise)
    : window_(attributes),
      groups_(attributes.integer("group", 1)),
      input_channels_(attributes.integer("input_channels", 1)),
      depthwise_(depthwise) {
  require(!depthwise || groups_ == input_channels_, "a depthwise layer has as many groups as channels");
  require(input_channels_ % groups_ == 0, groups_, " groups do not divide ", input_channels_, " input channels");
}

Shape Convolution::kernel(const Tensor& weight) const {
  weight.require_rank(rank() + 2);
  Shape sizes;
  for (int axis = 0; axis < rank(); ++axis) sizes.append(weight.shape[axis + 1]);
  return sizes;
}

Shape Convolution::output_shape(const Tensor& input, const Tensor& weight) const {
  const Shape sizes = kernel(weight);
  const Shape output = window_.output_shape(input, depthwise_ ? Dim(input_channels_) : weight.shape[0], sizes);
  input.require_shape(input.shape.with(1, input_channels_));
  weight.require_shape(
      weight.shape.with(rank() + 1, padded_channels(depthwise_ ? input_channels_ : input_channels_ / groups_)));
  require(weight.size(0) >= 1 && output[1].value() % groups_ == 0, groups_, " groups do not divide ", output[1],
          " output channels");
  require(weight.volume() <= std::numeric_limits<int32_t>::max(), "weight has 2^31 elements or more");
  require_countable_pixels(input.shape);
  require_countable_pixels(output);
  return output;
}

WindowGeometry Convolution::geometry(const Tensor& input, const Tensor& weight, const Tensor& output) const {
  return window_.geometry(input.shape, output.shape, kernel(weight));
}

}  // namespace trtconv
