#include "ops/conv/conv.h"

#include "ops/fused_conv/fused_conv.h"

namespace trtconv {
namespace {

enum Input { kInput, kWeight, kScale, kBias, kResidual };

constexpr const ConvKernel* kKernels[] = {
    &kFewInputsKernel,        // Cin <= 4
    &kStemKernel,             // Cin <= 4, with a large kernel or many outputs
    &kFewOutputsMmaKernel,    // Cout <= 8
    &kOffsetConvKernel,       // 2D with nine taps, and 9 <= Cout <= 32
    &kHopperPatchesKernel,    // 3D, with strides of 1 or 2
    &kFewOutputsFmaKernel,    // Cout <= 4, also in FP32
    &kPortablePatchesKernel,  // Cout <= 96
    &kConvGemmKernel,
};

// Their weights are packed in another order.
constexpr const ConvKernel* kDepthwiseKernels[] = {&kDepthwiseStripsKernel, &kDepthwiseBandsKernel,
                                                   &kDepthwiseGatherKernel};

class Conv final : public Operator {
 public:
  explicit Conv(const Attributes& attributes)
      : convolution_(attributes, attributes.flag("depthwise")), activation_(Activation::from(attributes)) {}

  std::vector<Shape> output_shapes(const Tensors& inputs) const override {
    const Shape output = convolution_.output_shape(inputs[kInput], inputs[kWeight]);
    fusion(inputs).check(output);
    return {output};
  }

  size_t workspace_bytes(const Call& call) const override {
    const Tensor& input = call.inputs[kInput];
    return convolution_.depthwise() ? staged_bytes(input)
                                    : convolution_workspace_bytes(input, call.outputs[0], groups());
  }

  bool has_tactics() const override { return !convolution_.depthwise(); }

  void launch(const Call& call) const override {
    const Tensors& in = call.inputs;
    Scratch scratch(call);
    const Tensor input = stage_input(in[kInput], scratch, call.stream, groups());
    const ConvLaunch launch = {call,       input,
                               scratch,    in[kWeight],
                               fusion(in), convolution_.geometry(in[kInput], in[kWeight], call.outputs[0]),
                               groups(),   convolution_.input_channels() / groups()};
    convolution_.depthwise() ? launch_cheapest(kDepthwiseKernels, launch) : launch_dense_conv(launch);
  }

 private:
  // A depthwise layer's weights and input are laid out as those of one group.
  int groups() const { return convolution_.depthwise() ? 1 : convolution_.groups(); }
  Fusion fusion(const Tensors& in) const { return {in[kScale], in[kBias], in[kResidual], activation_}; }

  Convolution convolution_;
  Activation activation_;
};

}  // namespace

void launch_dense_conv(const ConvLaunch& launch) { launch_cheapest(kKernels, launch); }

OperatorSpec conv_spec() {
  return {"TrtconvConv",
          /*version=*/2,  // 2 added SiLU.
          ConvTypes::all(),
          with_fusion({{"input", Role::kFeatures}, {"weight", Role::kWeights}}),
          {{"output", Role::kFeatures}},
          convolution_attributes({"depthwise"}),
          make_operator<Conv>};
}

}  // namespace trtconv
