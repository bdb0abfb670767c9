#include "core/convolution.h"

#include <limits>

namespace trtconv {
namespace {

// Elements are addressed with 64 bits, and pixels with 32.
void require_countable_pixels(const Shape& shape) {
  const Dim pixels = shape.with(1, 1).volume();
  require(!pixels.known() || pixels.value() < std::numeric_limits<int32_t>::max() - 1024, "a tensor of shape ", shape,
          " has 2^31 pixels or more. Split the batch");
}

}  // namespace

void Fusion::check(const Shape& output) const {
  scale.require_shape({output[1]});
  bias.require_shape({output[1]});
  residual.require_shape(output);
}

Convolution::Convolution(const Attributes& attributes)
    : window_(attributes),
      groups_(attributes.integer("group", 1)),
      input_channels_(attributes.integer("input_channels", 1)) {
  require(input_channels_ % groups_ == 0, groups_, " groups do not divide ", input_channels_, " input channels");
}

Shape Convolution::kernel(const Tensor& weight) const {
  require(weight.shape.rank() == rank() + 2, "weight has shape ", weight.shape, ", but must have ", rank() + 2, " axes");
  Shape sizes;
  for (int axis = 0; axis < rank(); ++axis) sizes.append(weight.shape[axis + 1]);
  return sizes;
}

Shape Convolution::output_shape(const Tensor& input, const Tensor& weight) const {
  const Shape output = window_.output_shape(input, weight.shape[0], kernel(weight));
  input.require_shape(input.shape.with(1, input_channels_));
  weight.require_shape(weight.shape.with(rank() + 1, padded_channels(input_channels_ / groups_)));
  require(weight.size(0) % groups_ == 0, groups_, " groups do not divide ", weight.size(0), " output channels");
  require(weight.volume() <= std::numeric_limits<int32_t>::max(), "weight has 2^31 elements or more");
  require_countable_pixels(input.shape);
  require_countable_pixels(output);
  return output;
}

WindowGeometry Convolution::geometry(const Tensor& input, const Tensor& weight, const Tensor& output) const {
  return window_.geometry(input.shape, output.shape, kernel(weight));
}

}  // namespace trtconv
