// The maximum over each point's neighbours.
#include "core/convolution.h"
#include "kernels/maximum.cuh"
#include "kernels/workspace.h"

namespace trtconv {

using FlexPoolTypes = FloatTypes;

template <class T>
void pool_points(const Call& call) {
  Scratch scratch(call);
  const FeatureMap<T> input(stage_input(call.inputs[0], scratch, call.stream)), output(call.outputs[0]);
  const int* neighbours = call.inputs[1].as<int>();
  const int64_t per_point = call.inputs[1].size(1);
  for_each_run(call.outputs[0], call.stream, [=] __device__(int row, int channel, int count) {
    const int size = input.image_pixels.value();
    const Divisor::Result place = input.image_pixels.divide(row);
    RunMaximum maximum;
    for (int k = 0; k < per_point; ++k) {
      const uint32_t source = neighbours[(place.quotient * per_point + k) * size + place.remainder];
      if (source < size) maximum.add(input, place.quotient * size + source, channel, count);
    }
    output.store(row, channel, count, maximum.largest);
  });
}

namespace {

class FlexPool final : public Operator {
 public:
  explicit FlexPool(const Attributes&) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[0].require_rank(3);
    in[1].require_shape(in[0].shape.with(1, in[1].shape[1]));
    require_countable_pixels(in[0].shape);
    return {in[0].shape};
  }

  size_t workspace_bytes(const Call& call) const override { return staged_bytes(call.inputs[0]); }

  void launch(const Call& call) const override {
    dispatch_dtype(FlexPoolTypes{}, call.inputs[0].type, [&](auto element) { pool_points<decltype(element)>(call); });
  }
};

}  // namespace

OperatorSpec flex_pool_spec() {
  return {"TrtconvFlexPool",
          /*version=*/1,
          FlexPoolTypes::all(),
          {{"features", Role::kFeatures}, {"neighbours", Role::kIndices}},
          {{"output", Role::kFeatures}},
          {},
          make_operator<FlexPool>};
}

}  // namespace trtconv
