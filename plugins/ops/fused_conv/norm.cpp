#include "ops/fused_conv/norm.h"

#include <algorithm>

#include "core/kernel_table.h"

namespace trtconv {
namespace {

// The slices of a group that are merged in the time of a pass over nothing, and the bytes of that pass for each more.
TRTCONV_COST_CONSTANT(kMergedSlices, 2048);
TRTCONV_COST_CONSTANT(kBytesPerMergedSlice, 4096);

}  // namespace

Activation activation_named(const Attributes& attributes, const std::string& prefix) {
  Attributes own;
  own.set("activation", attributes.text(prefix + "activation"));
  own.set("alpha", Attributes::Floats{attributes.real(prefix + "alpha")});
  return Activation::from(own);
}

void require_engine_layouts(const Call& call) {
  for (const Tensors* tensors : {&call.inputs, &call.outputs}) {
    for (const Tensor& tensor : *tensors) {
      const bool is_volume = tensor.shape.rank() == 5 && std::string_view(tensor.name) != "weight";
      require(!is_volume || tensor.channels_last() == HalfTypes::contains(tensor.type), tensor.name,
              " must be channels-last in 16 bits, and linear in FP32");
    }
  }
}

std::vector<AttributeSpec> Norm::with_attributes(std::vector<AttributeSpec> own) {
  own.insert(own.end(), {"output_types",
                         {"norm", "none"},
                         {"norm_groups", 1},
                         {"norm_epsilon", 0.f},
                         {"norm_floor", 0.f},
                         {"norm_activation", "none"},
                         {"norm_alpha", 0.f}});
  return own;
}

Norm Norm::from(const Attributes& attributes) {
  const auto kind = static_cast<Kind>(attributes.choice("norm", {"none", "group", "channel"}));
  const Attributes::Ints& types = attributes.integers("output_types", 0);
  const bool has_result = !types.empty() && types.back() != 0, has_table = types.size() > 1 && types.end()[-2] != 0;
  require((has_result || has_table) == (kind != kNone) && (!has_table || kind == kGroup),
          "a norm gives its result, a group norm may give its table, and nothing else gives either");
  return {kind, attributes.integer("norm_groups", 1), attributes.real("norm_epsilon"), attributes.real("norm_floor"),
          activation_named(attributes, "norm_")};
}

void Norm::check(const Shape& input, const Tensor& scale, const Tensor& bias, const Tensor& residual) const {
  check_groups(input, groups);
  require(kind != kChannel || input[1].value() <= kMostChannels, "a channel norm has at most ", kMostChannels,
          " channels");
  require(kind == kGroup || !residual, "only a group norm has a residual");
  Fusion{scale, bias, residual, activation}.check(input);
}

void NormLaunch::take_workspace(const Tensor& input, Scratch& scratch) {
  if (kind != kGroup) return;
  int64_t cubes = 1;  // A kernel may write a slice for each cube of 8 x 8 x 8 pixels.
  for (int axis = 2; axis < input.shape.rank(); ++axis) cubes *= (input.size(axis) + 7) / 8;
  most_slices = std::max<int64_t>(kMostSlices, cubes);
  moments = scratch.take<Moments>(input.size(0) * input.size(1) * most_slices);
  if (!table) table.data = scratch.take<float>(table_shape(input.shape).volume().value());
}

bool NormLaunch::takes_moments(const Tensor& input, int64_t slices) const {
  return kind == kGroup && slices <= most_slices &&
         input.size(1) / groups * slices <= kMergedSlices + input.bytes() / kBytesPerMergedSlice;
}

void NormLaunch::run(const Tensor& input, cudaStream_t stream, int slices) const {
  if (kind == kChannel) launch_channel_norm(*this, input, stream);
  if (kind != kGroup) return;
  if (slices == 0) slices = find_moments(input, groups, moments, stream);
  write_table(input.shape, moments, slices, groups, epsilon, fusion(), table.as<float>(), stream);
  if (output) apply_table(input, table.as<float>(), fusion(), output, stream);
}

}  // namespace trtconv
