#include "ops/fused_conv/layer.h"

#include <algorithm>

namespace trtconv::fused_conv {
namespace {

void run_in_passes(const FusedLaunch& launch) {
  if (launch.joins()) join_sources(launch);
  Call call = launch.call;
  call.tactic.kernel = nullptr;  // It named this row.
  launch_dense_conv(
      {call, launch.input, launch.scratch, launch.weight, launch.fusion, launch.window, 1, launch.group_channels});
  finish_in_passes(launch);
}

const FusedKernel kSeparatePassesKernel = {"separate_passes", any_layer, always_wins, run_in_passes};

}  // namespace

FusedLayer::FusedLayer(const Attributes& attributes)
    : convolution(attributes),
      edge_pads(attributes.integers("edge_pads", 0)),
      norm(Norm::from(attributes)),
      activation(Activation::from(attributes)),
      input_activation(activation_named(attributes, "input_")),
      second_activation(activation_named(attributes, "second_")) {
  require(convolution.rank() == 3 && convolution.groups() == 1, "a fused layer has three axes and one group");
  require(edge_pads.size() == 6, "'edge_pads' must hold 6 numbers");
}

bool FusedLayer::repeats_edges() const { return *std::max_element(edge_pads.begin(), edge_pads.end()) > 0; }

Tensor FusedLayer::joined(const Tensors& in) const {
  Tensor input = in[kInput];
  input.require_rank(5), in[kSecond].require_rank(5);
  if (in[kSecond]) input.shape = input.shape.with(1, input.shape[1] + in[kSecond].shape[1]);
  for (int axis = 2; axis < 5; ++axis) {
    require(!input.shape[axis].known() || input.size(axis) > 0, "input of shape ", in[kInput].shape, " has no pixels");
    input.shape = input.shape.with(axis, input.shape[axis] + (edge_pads[axis - 2] + edge_pads[axis + 1]));
  }
  return input;
}

// An output that only the norm reads is normalised in place.
FusedLayer::Buffers FusedLayer::take_buffers(const Call& call, Scratch& scratch) const {
  const Tensors &in = call.inputs, &out = call.outputs;
  Buffers buffers = {joined(in),
                     out[kOutput] ? out[kOutput] : out[kNormalised],
                     {norm, in[kOutputScale], in[kOutputBias], in[kOutputResidual], out[kTable], out[kNormalised]}};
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

size_t FusedLayer::workspace_bytes(const Call& call) const {
  Scratch scratch;
  const Buffers buffers = take_buffers(call, scratch);
  return scratch.used() + convolution_workspace_bytes(buffers.input, buffers.output);
}

void FusedLayer::launch(const Call& call) const {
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
                      {in[kScale], in[kBias], widens ? none : in[kResidual], widens ? Activation{} : activation},
                      convolution.geometry(buffers.input, in[kWeight], buffers.output),
                      1,
                      convolution.input_channels()});
  if (!narrows) launch.sources[0] = {in[kInput], in[kInputTable], input_activation};
  launch.sources[1] = {in[kSecond], in[kSecondTable], second_activation};
  if (repeats_edges()) {  // No loader does.
    join_sources(launch, edge_pads);
    launch.sources[0] = {buffers.input}, launch.sources[1] = {};
  }
  launch.norm = buffers.norm;
  launch.keeps_output = static_cast<bool>(call.outputs[kOutput]);
  if (widens) launch.floats = {call.outputs[kOutput], in[kResidual], activation};
  launch_cheapest({&kFusedHopperPatchesKernel, &kFusedPortablePatchesKernel, &kSeparatePassesKernel}, launch);
}

}  // namespace trtconv::fused_conv
