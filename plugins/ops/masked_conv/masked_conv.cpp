#include "ops/masked_conv/masked_conv.h"

namespace trtconv {
namespace {

enum Input { kInput, kPixels, kCount, kWeight, kScale, kBias, kResidual, kMean, kRstd, kGamma, kBeta };

class MaskedConv final : public Operator {
 public:
  explicit MaskedConv(const Attributes& attributes)
      : convolution_(attributes), fill_(attributes.real("fill")), activation_(Activation::from(attributes)) {
    require(convolution_.rank() == 2, "a masked convolution has two spatial axes");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Shape output = convolution_.output_shape(in[kInput], in[kWeight]);
    const Shape mask = output.with(1, 1);
    require(in[kPixels].shape.may_equal(mask) || in[kPixels].shape.may_equal(mask.with(0, 1)), "the mask has shape ",
            in[kPixels].shape, ", but ", mask, " is expected");
    in[kCount].require_shape({1});
    fusion(in).check(output);
    for (Input part : {kRstd, kGamma, kBeta})
      require(!in[part] == !in[kMean], "a norm needs mean, rstd, gamma and beta");
    if (in[kMean]) {
      in[kMean].require_rank(2);
      const Dim& groups = in[kMean].shape[1];
      require(!groups.known() || (groups.value() >= 1 && output[1].value() % groups.value() == 0), groups,
              " norm groups do not divide ", output[1], " channels");
      for (Input part : {kMean, kRstd}) in[part].require_shape({output[0], groups});
      for (Input part : {kGamma, kBeta}) in[part].require_shape({output[1]});
    }
    return {output};
  }

  size_t workspace_bytes(const Call& call) const override {
    return convolution_workspace_bytes(call.inputs[kInput], call.outputs[0], convolution_.groups());
  }

  void launch(const Call& call) const override {
    const Tensors& in = call.inputs;
    const int groups = convolution_.groups();
    Scratch scratch(call);
    const Tensor input = stage_input(in[kInput], scratch, call.stream, groups);
    launch_masked_conv({call,
                        input,
                        scratch,
                        in[kPixels],
                        in[kCount],
                        in[kWeight],
                        fusion(in),
                        {in[kMean], in[kRstd], in[kGamma], in[kBeta]},
                        convolution_.geometry(in[kInput], in[kWeight], call.outputs[0]),
                        groups,
                        convolution_.input_channels() / groups,
                        fill_});
  }

 private:
  Fusion fusion(const Tensors& in) const { return {in[kScale], in[kBias], in[kResidual], activation_}; }

  Convolution convolution_;
  float fill_;
  Activation activation_;
};

}  // namespace

OperatorSpec masked_conv_spec() {
  return {"TrtconvMaskedConv",
          /*version=*/2,  // 2 added SiLU.
          MaskedConvTypes::all(),
          with_fusion({{"input", Role::kFeatures},
                       {"pixels", Role::kIndices},
                       {"count", Role::kIndices},
                       {"weight", Role::kWeights}},
                      {{"mean", Role::kFloats, true},
                       {"rstd", Role::kFloats, true},
                       {"gamma", Role::kFloats, true},
                       {"beta", Role::kFloats, true}}),
          {{"output", Role::kFeatures}},
          convolution_attributes({{"fill", 0.f}}),
          make_operator<MaskedConv>};
}

}  // namespace trtconv
