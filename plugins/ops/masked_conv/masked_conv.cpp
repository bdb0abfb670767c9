#include "ops/masked_conv/masked_layer.h"

namespace trtconv {
namespace {

using namespace masked;

class MaskedConv final : public Operator, Settings {
 public:
  explicit MaskedConv(const Attributes& attributes)
      : Settings{Convolution(attributes), attributes.real("fill"), attributes.flag("fills"),
                 Activation::from(attributes)} {
    require(convolution.rank() == 2, "a masked convolution has two spatial axes");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Shape output = convolution.output_shape(in[kInput], in[kWeight]);
    const Shape mask = output.with(1, 1);
    require(in[kPixels].shape.may_equal(mask) || in[kPixels].shape.may_equal(mask.with(0, 1)), "the mask has shape ",
            in[kPixels].shape, ", but ", mask, " is expected");
    in[kCount].require_shape({1});
    fusion(in).check(output);
    check_norm(in, output);
    check_background(in, convolution.kernel(in[kWeight]));
    return {output};
  }

  size_t workspace_bytes(const Call& call) const override {
    const Tensor& background = call.inputs[kBackground];
    return convolution_workspace_bytes(call.inputs[kInput], call.outputs[0], convolution.groups()) +
           (background ? staged_bytes(background, convolution.groups()) : 0);
  }

  void launch(const Call& call) const override { launch_masked_conv(stage(*this, call)); }

  int group_branches() const override { return 1; }
  void launch_group(const Members& members) const override {
    const auto settings_of = [](const Operator* op) -> const Settings& { return *static_cast<const MaskedConv*>(op); };
    if (!try_group(members, settings_of)) Operator::launch_group(members);
  }
};

}  // namespace

OperatorSpec masked_conv_spec() {
  return {"TrtconvMaskedConv",
          /*version=*/3,  // 2 added SiLU, and 3 `fills` and the background.
          MaskedConvTypes::all(),
          with_fusion({{"input", Role::kFeatures},
                       {"pixels", Role::kIndices},
                       {"count", Role::kIndices},
                       {"weight", Role::kWeights}},
                      {{"mean", Role::kFloats, true},
                       {"rstd", Role::kFloats, true},
                       {"gamma", Role::kFloats, true},
                       {"beta", Role::kFloats, true},
                       {"input_mask", Role::kIndices, true},
                       {"background", Role::kFeatures, true}}),
          {{"output", Role::kFeatures}},
          convolution_attributes({{"fill", 0.f}, {"fills", 1}}),
          make_operator<MaskedConv>};
}

}  // namespace trtconv
