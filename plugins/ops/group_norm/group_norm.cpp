// GroupNorm, which with a group for each channel is InstanceNorm, and its statistics alone.
#include "ops/group_norm/group_norm.h"

namespace trtconv {
namespace {

class GroupStatistics final : public Operator {
 public:
  explicit GroupStatistics(const Attributes& attributes)
      : groups_(attributes.integer("groups", 1)),
        epsilon_(attributes.real("epsilon")),
        unbiased_(attributes.flag("unbiased")) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_groups(in[kNormInput].shape, groups_);
    const Shape shape = {in[kNormInput].shape[0], groups_};
    return {shape, shape};
  }

  size_t workspace_bytes(const Call& call) const override {
    return group_norm_workspace_bytes(call.inputs[kNormInput]);
  }
  void launch(const Call& call) const override { launch_group_statistics(call, groups_, epsilon_, unbiased_); }

 private:
  int groups_;
  float epsilon_;
  bool unbiased_;
};

class GroupNorm final : public Operator {
 public:
  explicit GroupNorm(const Attributes& attributes)
      : groups_(attributes.integer("groups", 1)),
        epsilon_(attributes.real("epsilon")),
        activation_(Activation::from(attributes)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_groups(in[kNormInput].shape, groups_);
    fusion(in).check(in[kNormInput].shape);
    return {in[kNormInput].shape};
  }

  size_t workspace_bytes(const Call& call) const override {
    return group_norm_workspace_bytes(call.inputs[kNormInput]);
  }
  void launch(const Call& call) const override { launch_group_norm(call, fusion(call.inputs), groups_, epsilon_); }

 private:
  Fusion fusion(const Tensors& in) const { return {in[kNormScale], in[kNormBias], in[kNormResidual], activation_}; }

  int groups_;
  float epsilon_;
  Activation activation_;
};

}  // namespace

void check_groups(const Shape& input, int groups) {
  require(input.rank() >= 3, "input has shape ", input, ", but must have at least 3 axes");
  const int64_t channels = input[1].value();
  require(channels >= groups && channels % groups == 0, groups, " groups do not divide ", channels, " channels");
  require_countable_pixels(input);
}

OperatorSpec group_statistics_spec() {
  return {"TrtconvGroupStatistics",
          /*version=*/1,
          GroupNormTypes::all(),
          {{"input", Role::kFeatures}},
          {{"mean", Role::kFloats}, {"rstd", Role::kFloats}},
          {{"groups", 1}, {"epsilon", 1e-5f}, {"unbiased", 0}},
          make_operator<GroupStatistics>};
}

OperatorSpec group_norm_spec() {
  return {"TrtconvGroupNorm",
          /*version=*/2,  // 2 added SiLU.
          GroupNormTypes::all(),
          with_fusion({{"input", Role::kFeatures}}),
          {{"output", Role::kFeatures}},
          with_activation({{"groups", 1}, {"epsilon", 1e-5f}}),
          make_operator<GroupNorm>};
}

}  // namespace trtconv
