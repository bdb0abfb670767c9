// A norm with no convolution of ours before it: a group norm's table for the FusedConv after it, or a channel norm.
#include "ops/fused_conv/norm.h"

namespace trtconv {
namespace {

enum Input { kInput, kScale, kBias };
enum Output { kTable, kNormalised };

class FusedNorm final : public Operator {
 public:
  explicit FusedNorm(const Attributes& attributes) : norm_(Norm::from(attributes)) {
    require(norm_.kind != Norm::kNone, "the node has no norm");
    const auto type = static_cast<DataType>(attributes.integers("input_types", 0).at(kInput));
    require(norm_.kind == Norm::kChannel || type != DataType::kFloat, "only a channel norm reads FP32");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[kInput].require_rank(5);
    norm_.check(in[kInput].shape, in[kScale], in[kBias], {});
    return {table_shape(in[kInput].shape), in[kInput].shape};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    prepare(call, scratch);
    return scratch.used();
  }

  void launch(const Call& call) const override {
    require_engine_layouts(call);
    Scratch scratch(call);
    prepare(call, scratch).run(call.inputs[kInput], call.stream);
  }

 private:
  NormLaunch prepare(const Call& call, Scratch& scratch) const {
    NormLaunch norm = {norm_, call.inputs[kScale],  call.inputs[kBias],
                       {},    call.outputs[kTable], call.outputs[kNormalised]};
    norm.take_workspace(call.inputs[kInput], scratch);
    return norm;
  }

  Norm norm_;
};

}  // namespace

OperatorSpec fused_norm_spec() {
  return {"TrtconvFusedNorm",
          /*version=*/1,
          HalfTypes::all(),
          {{"input", Role::kPositions}, {"norm_scale", Role::kFloats, true}, {"norm_bias", Role::kFloats, true}},
          {{"table", Role::kFloats, true}, {"normalised", Role::kFeatures, true}},
          Norm::with_attributes({}),
          make_operator<FusedNorm>};
}

}  // namespace trtconv
