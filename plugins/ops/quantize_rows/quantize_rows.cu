// The real rows of a sparse tensor as INT8.
#include "kernels/joined_rows.cuh"
#include "kernels/packed_rows.cuh"
#include "kernels/row_runs.cuh"

namespace trtconv {
namespace {

using QuantizeRowsTypes = FloatTypes;

template <class T>
void quantize(const JoinedRows<T> input, const PackedRows output, const RowCount& rows, cudaStream_t stream) {
  for_each_row_run(rows, input.channels(), stream, [=] __device__(int row, int channel, int count) {
    float values[kRunWidth];
    input.load(row, channel, count, values);
    channel + count == input.channels() ? output.store_last(row, channel, count, values)
                                        : output.store(row, channel, values);
  });
}

enum Input { kFeatures, kCount, kJoined };

class QuantizeRows final : public Operator {
 public:
  explicit QuantizeRows(const Attributes& attributes) : step_(step_from(attributes, "step")) {
    require(step_ > 0, "'step' cannot be zero");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Shape rows = joined_shape(in[kFeatures], in[kJoined], in[kCount]);
    return {{rows[0], packed_words(rows[1])}};
  }

  void launch(const Call& call) const override {
    const Tensor& features = call.inputs[kFeatures];
    dispatch_dtype(QuantizeRowsTypes{}, features.type, [&](auto element) {
      quantize(JoinedRows<decltype(element)>(features, call.inputs[kJoined]), PackedRows(call.outputs[0], step_),
               RowCount(call.inputs[kCount], features.size(0)), call.stream);
    });
  }

 private:
  float step_;
};

}  // namespace

OperatorSpec quantize_rows_spec() {
  return {"TrtconvQuantizeRows",
          /*version=*/2,  // 2 added `joined`.
          QuantizeRowsTypes::all(),
          {{"features", Role::kFeatures}, {"count", Role::kIndices, true}, {"joined", Role::kFeatures, true}},
          {{"packed", Role::kIndices}},
          {"step"},
          make_operator<QuantizeRows>};
}

}  // namespace trtconv
