// The maximum, the mean or the sum over a row's neighbours.
#include "core/rows.h"
#include "kernels/maximum.cuh"
#include "kernels/row_runs.cuh"

namespace trtconv {

using SparsePoolTypes = FloatTypes;

enum class Pooling { kMax, kMean, kSum };

template <class T>
void pool_neighbours(const Call& call, Pooling pooling) {
  const FeatureMap<T> input(call.inputs[0]), output(call.outputs[0]);
  const int* map = call.inputs[1].as<int>();
  const RowCount rows(call.inputs[2], call.outputs[0].size(0));
  const int64_t taps = call.inputs[1].size(0), input_rows = call.inputs[0].size(0);
  for_each_row_run(rows, output.channels, call.stream, [=] __device__(int row, int channel, int count) {
    RunMaximum maximum;
    float sums[kRunWidth] = {};
    int taken = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const uint32_t source = map[tap * rows.capacity + row];
      if (source >= input_rows) continue;
      if (pooling == Pooling::kMax) {
        maximum.add(input, source, channel, count);
        continue;
      }
      float values[kRunWidth];
      input.load(source, channel, count, values);
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) sums[i] += values[i];
      ++taken;
    }
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i)
      sums[i] =
          pooling == Pooling::kMax ? maximum.largest[i] : sums[i] / (pooling == Pooling::kMean ? max(taken, 1) : 1);
    output.store(row, channel, count, sums);
  });
}

namespace {

class SparsePool final : public Operator {
 public:
  explicit SparsePool(const Attributes& attributes)
      : pooling_(static_cast<Pooling>(attributes.choice("reduction", {"max", "mean", "sum"}))) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_rows(in[0], in[2]);
    in[1].require_rank(2);
    return {{in[1].shape[1], in[0].shape[1]}};
  }

  void launch(const Call& call) const override {
    dispatch_dtype(SparsePoolTypes{}, call.inputs[0].type,
                   [&](auto element) { pool_neighbours<decltype(element)>(call, pooling_); });
  }

 private:
  Pooling pooling_;
};

}  // namespace

OperatorSpec sparse_pool_spec() {
  return {"TrtconvSparsePool",
          /*version=*/2,  // 2 added `reduction`.
          SparsePoolTypes::all(),
          {{"features", Role::kFeatures}, {"map", Role::kIndices}, {"count", Role::kIndices, true}},
          {{"output", Role::kFeatures}},
          {{"reduction", "max"}},
          make_operator<SparsePool>};
}

}  // namespace trtconv
