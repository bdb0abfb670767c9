#include "ops/masked_conv/masked_conv.h"

#include <algorithm>

namespace trtconv {
namespace {

enum Input {
  kInput,
  kPixels,
  kCount,
  kWeight,
  kScale,
  kBias,
  kResidual,
  kMean,
  kRstd,
  kGamma,
  kBeta,
  kInputMask,
  kBackground
};

class MaskedConv final : public Operator {
 public:
  explicit MaskedConv(const Attributes& attributes)
      : convolution_(attributes),
        fill_(attributes.real("fill")),
        fills_(attributes.flag("fills")),
        activation_(Activation::from(attributes)) {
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
    require(!in[kInputMask] == !in[kBackground], "a background and the input's mask go together");
    if (in[kBackground]) {
      const Shape input_mask = in[kInput].shape.with(1, 1);
      in[kBackground].require_shape(in[kInput].shape);
      if (!in[kInputMask].shape.may_equal(input_mask.with(0, 1))) in[kInputMask].require_shape(input_mask);
      require(convolution_.kernel(in[kWeight]).volume().value() <= kMostBackgroundTaps,
              "a layer with a background has at most ", kMostBackgroundTaps, " taps");
    }
    return {output};
  }

  size_t workspace_bytes(const Call& call) const override {
    const Tensor& background = call.inputs[kBackground];
    return convolution_workspace_bytes(call.inputs[kInput], call.outputs[0], convolution_.groups()) +
           (background ? staged_bytes(background, convolution_.groups()) : 0);
  }

  void launch(const Call& call) const override { launch_masked_conv(staged(call)); }

  int group_branches() const override { return 1; }
  void launch_group(const Members& members) const override {
    const auto joins = [&](const Member& member) {
      const auto& other = static_cast<const MaskedConv&>(*member.op);
      const Tensors& in = member.call.inputs;
      const auto is_staged = [&](const Tensor& map) { return !map || staged_bytes(map, convolution_.groups()) == 0; };
      return HalfTypes::contains(in[kInput].type) && is_staged(in[kInput]) && is_staged(in[kBackground]) &&
             other.convolution_.groups() == convolution_.groups() &&
             other.convolution_.input_channels() == convolution_.input_channels() &&
             in[kWeight].shape.may_equal(members.front().call.inputs[kWeight].shape);
    };
    if (!std::all_of(members.begin(), members.end(), joins)) return Operator::launch_group(members);
    std::vector<MaskedConvLaunch> launches;
    for (const auto& [op, call] : members) launches.push_back(static_cast<const MaskedConv*>(op)->staged(call));
    launch_masked_group(launches);
  }

 private:
  MaskedConvLaunch staged(const Call& call) const {
    const Tensors& in = call.inputs;
    const int groups = convolution_.groups();
    Scratch scratch(call);
    const Tensor input = stage_input(in[kInput], scratch, call.stream, groups);
    const Tensor background = in[kBackground] ? stage_input(in[kBackground], scratch, call.stream, groups) : Tensor();
    return {call,
            input,
            background,
            scratch,
            in[kPixels],
            in[kCount],
            in[kWeight],
            in[kInputMask],
            fusion(in),
            {in[kMean], in[kRstd], in[kGamma], in[kBeta]},
            convolution_.geometry(in[kInput], in[kWeight], call.outputs[0]),
            groups,
            convolution_.input_channels() / groups,
            fill_,
            fills_};
  }

  Fusion fusion(const Tensors& in) const { return {in[kScale], in[kBias], in[kResidual], activation_}; }

  Convolution convolution_;
  float fill_;
  bool fills_;
  Activation activation_;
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
