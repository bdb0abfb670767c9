// vol2col, and its adjoint col2vol.
#include "ops/columns/columns.h"

namespace trtconv {
namespace {

class Columns : public Operator {
 public:
  explicit Columns(const Attributes& attributes)
      : window_(attributes), kernel_(shape_attribute(attributes, "kernel_shape", 3)) {
    require(window_.rank() == 3 && kernel_.volume().value() <= Attributes::kLargest,
            "the window must have three axes, and at most 2^24 taps");
  }

 protected:
  Shape windows(const Tensor& volume) const { return window_.output_shape(volume, 1, kernel_); }
  Shape columns_of(const Tensor& volume) const {
    require_countable_pixels(volume.shape);
    require_countable_pixels(windows(volume));
    return {volume.shape[0], volume.shape[1] * kernel_.volume(), windows(volume).volume(2)};
  }
  WindowGeometry geometry(const Tensor& volume) const {
    return window_.geometry(volume.shape, windows(volume), kernel_);
  }

  Window window_;
  Shape kernel_;
};

class Vol2Col final : public Columns {
 public:
  using Columns::Columns;

  std::vector<Shape> output_shapes(const Tensors& inputs) const override { return {columns_of(inputs[0])}; }
  void launch(const Call& call) const override {
    launch_vol2col(call.inputs[0], call.outputs[0], geometry(call.inputs[0]), call.stream);
  }
};

class Col2Vol final : public Columns {
 public:
  explicit Col2Vol(const Attributes& attributes)
      : Columns(attributes), size_(shape_attribute(attributes, "output_size", 3)) {}

  std::vector<Shape> output_shapes(const Tensors& inputs) const override {
    const Tensor& columns = inputs[0];
    columns.require_rank(3);
    const Tensor volume = {{columns.shape[0], columns.shape[1] / kernel_.volume(), size_[0], size_[1], size_[2]}};
    columns.require_shape(columns_of(volume));
    return {volume.shape};
  }
  void launch(const Call& call) const override {
    launch_col2vol(call.inputs[0], call.outputs[0], geometry(call.outputs[0]), call.stream);
  }

 private:
  Shape size_;
};

}  // namespace

OperatorSpec vol2col_spec() {
  return {"TrtconvVol2Col",
          /*version=*/1,
          ColumnsTypes::all(),
          {{"input", Role::kFeatures}},
          {{"columns", Role::kFeatures}},
          {"kernel_shape", "strides", "pads", "dilations"},
          make_operator<Vol2Col>};
}

OperatorSpec col2vol_spec() {
  return {"TrtconvCol2Vol",
          /*version=*/1,
          ColumnsTypes::all(),
          {{"columns", Role::kFeatures}},
          {{"output", Role::kFeatures}},
          {"output_size", "kernel_shape", "strides", "pads", "dilations"},
          make_operator<Col2Vol>};
}

}  // namespace trtconv
