// The maximum over a row's neighbours.
#include "core/rows.h"
#include "kernels/maximum.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

using SparsePoolTypes = FloatTypes;

template <class T>
void pool_neighbours(const Call& call) {
  const FeatureMap<T> input(call.inputs[0]), output(call.outputs[0]);
  const int* map = call.inputs[1].as<int>();
  const RowCount rows(call.inputs[2], call.outputs[0].size(0));
  const int64_t taps = call.inputs[1].size(0), input_rows = call.inputs[0].size(0);
  for_each_run(call.outputs[0], call.stream, [=] __device__(int row, int channel, int count) {
    if (row >= rows()) return;
    RunMaximum maximum;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const uint32_t source = map[tap * rows.capacity + row];
      if (source < input_rows) maximum.add(input, source, channel, count);
    }
    output.store(row, channel, count, maximum.largest);
  });
}

namespace {

class SparsePool final : public Operator {
 public:
  explicit SparsePool(const Attributes&) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_rows(in[0], in[2]);
    in[1].require_rank(2);
    return {{in[1].shape[1], in[0].shape[1]}};
  }

  void launch(const Call& call) const override {
    dispatch_dtype(SparsePoolTypes{}, call.inputs[0].type,
                   [&](auto element) { pool_neighbours<decltype(element)>(call); });
  }
};

}  // namespace

OperatorSpec sparse_pool_spec() {
  return {"TrtconvSparsePool",
          /*version=*/1,
          SparsePoolTypes::all(),
          {{"features", Role::kFeatures}, {"map", Role::kIndices}, {"count", Role::kIndices, true}},
          {{"output", Role::kFeatures}},
          {},
          make_operator<SparsePool>};
}

}  // namespace trtconv
