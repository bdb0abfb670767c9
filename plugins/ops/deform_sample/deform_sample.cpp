// The core of DCNv3 and DCNv4.
#include "ops/deform_sample/deform_sample.h"

namespace trtconv {
namespace {

enum Input { kInput, kOffset, kMask };

Shape channels_first(const Shape& shape) { return {shape[0], shape[3], shape[1], shape[2]}; }

class DeformSample final : public Operator {
 public:
  explicit DeformSample(const Attributes& attributes)
      : window_(attributes),
        kernel_(shape_attribute(attributes, "kernel_shape", 2)),
        options_{attributes.integer("group", 1), attributes.real("offset_scale"), attributes.flag("softmax"),
                 attributes.flag("remove_center")} {
    require(window_.rank() == 2 && kernel_.volume().value() * options_.groups <= Attributes::kLargest,
            "the window must have two axes, and at most 2^24 samples");
    require(!options_.remove_center || (kernel_.volume().value() % 2 == 1 && kernel_.volume().value() > 1),
            "only an odd kernel has a centre to remove");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[kInput].require_rank(4);
    const int64_t channels = in[kInput].size(3),
                  samples = options_.groups * (kernel_.volume().value() - options_.remove_center);
    require(channels % options_.groups == 0, options_.groups, " groups do not divide ", channels, " channels");
    Tensor input = in[kInput];
    input.shape = channels_first(input.shape);
    const Shape map = window_.output_shape(input, channels, kernel_), output = {map[0], map[2], map[3], channels};
    require_countable_pixels(input.shape);
    require_countable_pixels(map);
    in[kOffset].require_shape(output.with(3, in[kMask] ? 2 * samples : padded_channels(3 * samples)));
    in[kMask].require_shape(output.with(3, samples));
    return {output};
  }

  void launch(const Call& call) const override {
    SampleOptions options = options_;
    options.packed = !call.inputs[kMask];
    launch_deform_sample(
        call,
        window_.geometry(channels_first(call.inputs[kInput].shape), channels_first(call.outputs[0].shape), kernel_),
        options);
  }

 private:
  Window window_;
  Shape kernel_;
  SampleOptions options_;
};

}  // namespace

OperatorSpec deform_sample_spec() {
  return {"TrtconvDeformSample",
          /*version=*/1,
          DeformSampleTypes::all(),
          {{"input", Role::kFeatures, false, false},
           {"offset", Role::kPositions, false, false},
           {"mask", Role::kPositions, true, false}},
          {{"output", Role::kFeatures, false, false}},
          {"kernel_shape",
           "strides",
           "pads",
           "dilations",
           {"group", 1},
           {"offset_scale", 1.f},
           {"softmax", 0},
           {"remove_center", 0}},
          make_operator<DeformSample>};
}

}  // namespace trtconv
