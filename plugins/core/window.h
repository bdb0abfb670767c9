// The geometry of a sliding window over one to three spatial axes.
#pragma once

#include "core/attributes.h"
#include "core/tensor.h"

namespace trtconv {

// Three axes (depth, height, width) for the device. A 2D window has a depth of 1.
struct WindowGeometry {
  int input[3], output[3], kernel[3], stride[3], pad[3], dilation[3];

  int taps() const { return kernel[0] * kernel[1] * kernel[2]; }
};

// An attribute that holds one size for each of `rank` axes.
Shape shape_attribute(const Attributes& attributes, const std::string& name, int rank, int32_t smallest = 1);

// The attributes `strides`, `pads` and `dilations`, as ONNX's Conv has them.
class Window {
 public:
  explicit Window(const Attributes& attributes);

  int rank() const { return static_cast<int>(strides_.size()); }
  // `kernel` holds the spatial sizes alone. The result keeps the input's batch.
  Shape output_shape(const Tensor& input, const Dim& channels, const Shape& kernel) const;
  // Of the transposed convolution, with `extra` cells at the end of each axis.
  Shape transposed_shape(const Tensor& input, const Dim& channels, const Shape& kernel,
                         const Attributes::Ints& extra) const;
  WindowGeometry geometry(const Shape& input, const Shape& output, const Shape& kernel) const;

 private:
  Attributes::Ints strides_, pads_, dilations_;
};

}  // namespace trtconv
