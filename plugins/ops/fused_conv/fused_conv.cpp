#include "ops/fused_conv/layer.h"

namespace trtconv {
namespace {

using namespace fused_conv;

class FusedConv final : public Operator {
 public:
  explicit FusedConv(const Attributes& attributes) : layer_(attributes) {
    const auto type = [&](const char* attribute, size_t port) {
      const Attributes::Ints& types = attributes.integers(attribute, 0);
      return port < types.size() ? static_cast<DataType>(types[port]) : DataType::kAbsent;
    };
    const auto has = [&](Input port) { return type("input_types", port) != DataType::kAbsent; };
    const DataType output = type("output_types", kOutput);
    require(output != DataType::kAbsent || type("output_types", kNormalised) != DataType::kAbsent,
            "a fused layer gives its output, or that of its norm");
    require(output == DataType::kFloat ? layer_.norm.kind == Norm::kNone
                                       : type("input_types", kResidual) != DataType::kFloat,
            "an FP32 output has no norm, and only it has an FP32 residual");
    require(type("input_types", kInput) != DataType::kFloat ||
                !(has(kInputTable) || has(kSecond) || layer_.repeats_edges()),
            "an FP32 input has no table, no second source and no repeated edges");
    require((has(kSecond) || !has(kSecondTable)) &&
                (has(kInputTable) || layer_.input_activation.kind == Activation::kNone) &&
                (has(kSecondTable) || layer_.second_activation.kind == Activation::kNone),
            "a source's activation needs its table, and a table needs its source");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Shape output = layer_.convolution.output_shape(layer_.joined(in), in[kWeight]);
    for (const Source& source : {Source{in[kInput], in[kInputTable]}, Source{in[kSecond], in[kSecondTable]}}) {
      if (!source.table && !in[kSecond]) continue;
      const int64_t channels = source.features.size(1);
      require(channels > 0 && channels % kChannelAlignment == 0, source.features.name,
              " must have a multiple of 8 channels");
      source.features.require_shape(in[kInput].shape.with(1, channels));
      source.table.require_shape(table_shape(source.features.shape));
    }
    Fusion{in[kScale], in[kBias], in[kResidual], layer_.activation}.check(output);
    layer_.norm.check(output, in[kOutputScale], in[kOutputBias], in[kOutputResidual]);
    return {output, table_shape(output), output};
  }

  size_t workspace_bytes(const Call& call) const override { return layer_.workspace_bytes(call); }
  bool has_tactics() const override { return true; }
  void launch(const Call& call) const override { layer_.launch(call); }

 private:
  FusedLayer layer_;
};

}  // namespace

OperatorSpec fused_conv_spec() {
  return {"TrtconvFusedConv",
          /*version=*/1,
          HalfTypes::all(),
          {{"input", Role::kPositions},
           {"weight", Role::kWeights},
           {"scale", Role::kFloats, true},
           {"bias", Role::kFloats, true},
           {"residual", Role::kPositions, true},
           {"input_table", Role::kFloats, true},
           {"second", Role::kFeatures, true},
           {"second_table", Role::kFloats, true},
           {"norm_scale", Role::kFloats, true},
           {"norm_bias", Role::kFloats, true},
           {"norm_residual", Role::kFeatures, true}},
          {{"output", Role::kPositions, true}, {"table", Role::kFloats, true}, {"normalised", Role::kFeatures, true}},
          Norm::with_attributes(convolution_attributes({"edge_pads",
                                                        {"input_activation", "none"},
                                                        {"input_alpha", 0.f},
                                                        {"second_activation", "none"},
                                                        {"second_alpha", 0.f}})),
          make_operator<FusedConv>};
}

}  // namespace trtconv
