#include "core/window.h"

namespace trtconv {

Shape shape_attribute(const Attributes& attributes, const std::string& name, int rank, int32_t smallest) {
  Shape shape;
  for (int32_t size : attributes.integers(name, smallest)) shape.append(size);
  require(shape.rank() == rank, "the attribute '", name, "' must hold ", rank, " numbers");
  return shape;
}

Window::Window(const Attributes& attributes)
    : strides_(attributes.integers("strides", 1)),
      pads_(attributes.integers("pads", 0)),
      dilations_(attributes.integers("dilations", 1)) {
  require(rank() >= 1 && rank() <= 3 && dilations_.size() == strides_.size() && pads_.size() == 2 * strides_.size(),
          "'strides' and 'dilations' need one value for each of up to three axes, and 'pads' two");
}

Shape Window::output_shape(const Tensor& input, const Dim& channels, const Shape& kernel) const {
  input.require_rank(rank() + 2);
  Shape output = {input.shape[0], channels};
  for (int axis = 0; axis < rank(); ++axis) {
    require(kernel[axis].value() >= 1, "the kernel ", kernel, " is empty");
    require(!input.shape[axis + 2].known() || input.size(axis + 2) >= 1, input.name, " of shape ", input.shape,
            " has no pixels");
    const Dim reach = (kernel[axis] - 1) * dilations_[axis] + 1;
    const Dim padded = input.shape[axis + 2] + (pads_[axis] + pads_[axis + rank()]);
    const Dim size = (padded - reach) / strides_[axis] + 1;
    require(!size.known() || size.value() >= 1, input.name, " of shape ", input.shape, " is smaller than the kernel ",
            kernel);
    require(!padded.known() || padded.value() < (1 << 29), input.name, " of shape ", input.shape, " is too large");
    output.append(size);
  }
  return output;
}

Shape Window::transposed_shape(const Tensor& input, const Dim& channels, const Shape& kernel,
                               const Attributes::Ints& extra) const {
  input.require_rank(rank() + 2);
  require(extra.size() == strides_.size(), "'output_padding' needs one value for each axis");
  Shape output = {input.shape[0], channels};
  for (int axis = 0; axis < rank(); ++axis) {
    const Dim reach = (kernel[axis] - 1) * dilations_[axis] + 1;
    const Dim size =
        (input.shape[axis + 2] - 1) * strides_[axis] + (reach + (extra[axis] - pads_[axis] - pads_[axis + rank()]));
    require(!size.known() || (size.value() >= 1 && size.value() < (1 << 29)), input.name, " of shape ", input.shape,
            " gives an output of size ", size);
    output.append(size);
  }
  return output;
}

WindowGeometry Window::geometry(const Shape& input, const Shape& output, const Shape& kernel) const {
  WindowGeometry g = {{1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {0, 0, 0}, {1, 1, 1}};
  for (int axis = 0; axis < rank(); ++axis) {
    const int i = 3 - rank() + axis;
    g.input[i] = static_cast<int>(input[axis + 2].value());
    g.output[i] = static_cast<int>(output[axis + 2].value());
    g.kernel[i] = static_cast<int>(kernel[axis].value());
    g.stride[i] = strides_[axis];
    g.pad[i] = pads_[axis];
    g.dilation[i] = dilations_[axis];
  }
  return g;
}

}  // namespace trtconv
