#include "ops/fused_conv/fused_conv.h"

#include <algorithm>

namespace trtconv {
namespace {

enum Input {
  kInput,
  kWeight,
  kScale,
  kBias,
  kResidual,
  kInputTable,
  kSecond,
  kSecondTable,
  kOutputScale,
  kOutputBias,
  kOutputResidual
};
enum Output { kOutput, kTable, kNormalised };

void run_in_passes(const FusedLaunch& launch) {
  if (launch.joins()) join_sources(launch);
  Call call = launch.call;
  call.tactic.kernel = nullptr;  // It named this row.
  launch_dense_conv(
      {call, launch.input, launch.scratch, launch.weight, launch.fusion, launch.window, 1, launch.group_channels});
  finish_in_passes(launch);
}

const FusedKernel kSeparatePassesKernel = {"separate_passes", any_layer, always_wins, run_in_passes};

class FusedConv final : public Operator {
 public:
  explicit FusedConv(const Attributes& attributes)
      : convolution_(attributes),
        edge_pads_(attributes.integers("edge_pads", 0)),
        norm_(Norm::from(attributes)),
        activation_(Activation::from(attributes)),
        input_activation_(activation_named(attributes, "input_")),
        second_activation_(activation_named(attributes, "second_")) {
    require(convolution_.rank() == 3 && convolution_.groups() == 1, "a fused layer has three axes and one group");
    require(edge_pads_.size() == 6, "'edge_pads' must hold 6 numbers");
    const auto type = [&](const char* attribute, size_t port) {
      const Attributes::Ints& types = attributes.integers(attribute, 0);
      return port < types.size() ? static_cast<DataType>(types[port]) : DataType::kAbsent;
    };
    const auto has = [&](Input port) { return type("input_types", port) != DataType::kAbsent; };
    const DataType output = type("output_types", kOutput);
    require(output != DataType::kAbsent || type("output_types", kNormalised) != DataType::kAbsent,
            "a fused layer gives its output, or that of its norm");
    require(output == DataType::kFloat ? norm_.kind == Norm::kNone : type("input_types", kResidual) != DataType::kFloat,
            "an FP32 output has no norm, and only it has an FP32 residual");
    require(type("input_types", kInput) != DataType::kFloat || !(has(kInputTable) || has(kSecond) || repeats_edges()),
            "an FP32 input has no table, no second source and no repeated edges");
    require((has(kSecond) || !has(kSecondTable)) && (has(kInputTable) || input_activation_.kind == Activation::kNone) &&
                (has(kSecondTable) || second_activation_.kind == Activation::kNone),
            "a source's activation needs its table, and a table needs its source");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Shape output = convolution_.output_shape(joined(in), in[kWeight]);
    for (const Source& source : {Source{in[kInput], in[kInputTable]}, Source{in[kSecond], in[kSecondTable]}}) {
      if (!source.table && !in[kSecond]) continue;
      const int64_t channels = source.features.size(1);
      require(channels > 0 && channels % kChannelAlignment == 0, source.features.name,
              " must have a multiple of 8 channels");
      source.features.require_shape(in[kInput].shape.with(1, channels));
      source.table.require_shape(table_shape(source.features.shape));
    }
    Fusion{in[kScale], in[kBias], in[kResidual], activation_}.check(output);
    norm_.check(output, in[kOutputScale], in[kOutputBias], in[kOutputResidual]);
    return {output, table_shape(output), output};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    const Buffers buffers = take_buffers(call, scratch);
    return scratch.used() + convolution_workspace_bytes(buffers.input, buffers.output);
  }

  bool has_tactics() const override { return true; }

  void launch(const Call& call) const override {
    require_engine_layouts(call);
    const Tensors& in = call.inputs;
    Scratch scratch(call);
    const Buffers buffers = take_buffers(call, scratch);
    const bool widens = call.outputs[kOutput].type == DataType::kFloat;
    const bool narrows = in[kInput].type == DataType::kFloat;
    if (narrows) narrow_input(in[kInput], buffers.input, call.stream);
    const Tensor none;
    Call plain = call;
    plain.outputs = {buffers.output};
    FusedLaunch launch({plain,
                        buffers.input,
                        scratch,
                        in[kWeight],
                        {in[kScale], in[kBias], widens ? none : in[kResidual], widens ? Activation{} : activation_},
                        convolution_.geometry(buffers.input, in[kWeight], buffers.output),
                        1,
                        convolution_.input_channels()});
    if (!narrows) launch.sources[0] = {in[kInput], in[kInputTable], input_activation_};
    launch.sources[1] = {in[kSecond], in[kSecondTable], second_activation_};
    if (repeats_edges()) {  // No loader does.
      join_sources(launch, edge_pads_);
      launch.sources[0] = {buffers.input}, launch.sources[1] = {};
    }
    launch.norm = buffers.norm;
    launch.keeps_output = static_cast<bool>(call.outputs[kOutput]);
    if (widens) launch.floats = {call.outputs[kOutput], in[kResidual], activation_};
    launch_cheapest({&kFusedHopperPatchesKernel, &kFusedPortablePatchesKernel, &kSeparatePassesKernel}, launch);
  }

 private:
  struct Buffers {
    Tensor input, output;  // Of the plain layer.
    NormLaunch norm;
  };

  bool repeats_edges() const { return *std::max_element(edge_pads_.begin(), edge_pads_.end()) > 0; }

  Tensor joined(const Tensors& in) const {
    Tensor input = in[kInput];
    input.require_rank(5), in[kSecond].require_rank(5);
    if (in[kSecond]) input.shape = input.shape.with(1, input.shape[1] + in[kSecond].shape[1]);
    for (int axis = 2; axis < 5; ++axis) {
      require(!input.shape[axis].known() || input.size(axis) > 0, "input of shape ", in[kInput].shape,
              " has no pixels");
      input.shape = input.shape.with(axis, input.shape[axis] + (edge_pads_[axis - 2] + edge_pads_[axis + 1]));
    }
    return input;
  }

  // An output that only the norm reads is normalised in place.
  Buffers take_buffers(const Call& call, Scratch& scratch) const {
    const Tensors &in = call.inputs, &out = call.outputs;
    Buffers buffers = {joined(in),
                       out[kOutput] ? out[kOutput] : out[kNormalised],
                       {norm_, in[kOutputScale], in[kOutputBias], in[kOutputResidual], out[kTable], out[kNormalised]}};
    const auto make_room = [&](Tensor& tensor) {
      tensor.type = call.precision.type, tensor.layout = Layout::kChannelsLast;
      const Shape padded = tensor.shape.with(1, padded_channels(tensor.size(1)));
      tensor.data = scratch.take<char>(padded.volume().value() * size_of(tensor.type));
    };
    if (in[kInputTable] || in[kSecond] || repeats_edges() || in[kInput].type == DataType::kFloat)
      make_room(buffers.input);
    if (buffers.output.type == DataType::kFloat) make_room(buffers.output);
    buffers.norm.take_workspace(buffers.output, scratch);
    return buffers;
  }

  Convolution convolution_;
  Attributes::Ints edge_pads_;
  Norm norm_;
  Activation activation_, input_activation_, second_activation_;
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
