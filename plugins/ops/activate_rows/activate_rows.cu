// A norm, an activation or a join of the real rows of a sparse tensor: activation(function(x) * scale + bias +
// residual).
#include "kernels/gemm/epilogue.cuh"
#include "kernels/joined_rows.cuh"
#include "kernels/row_runs.cuh"

namespace trtconv {

using ActivateRowsTypes = FloatTypes;

enum class RowFunction { kNone, kLayerNorm, kElu, kSigmoid, kTanh, kHardSwish };

template <class T>
void map_rows(const JoinedRows<T> input, const gemm::FusedEpilogue<T> epilogue, const RowCount& rows,
              RowFunction function, float alpha, cudaStream_t stream) {
  for_each_row_run(rows, input.channels(), stream, [=] __device__(int row, int channel, int count) {
    gemm::AccumulatorRun values[1];
    input.load(row, channel, count, values[0]);
    if (function != RowFunction::kNone) {
#pragma unroll
      for (float& x : values[0]) {
        x = function == RowFunction::kElu       ? (x > 0.f ? x : alpha * expm1f(x))
            : function == RowFunction::kSigmoid ? __fdividef(1.f, 1.f + __expf(-x))
            : function == RowFunction::kTanh    ? tanhf(x)
                                                : x * __saturatef(x * (1.f / 6) + 0.5f);
      }
    }
    epilogue.store(channel, count, {row}, values);
  });
}

// Eight lanes share a row, and read it three times through L1.
template <class T>
void normalise_rows(const JoinedRows<T> input, const gemm::FusedEpilogue<T> epilogue, const RowCount& rows,
                    float epsilon, cudaStream_t stream) {
  constexpr int kLanes = 8;
  for_each_counted(
      int64_t{rows.capacity} * kLanes, stream, [=] __device__ { return rows() * kLanes; },
      [=] __device__(int index) {
        const int row = index / kLanes, channels = input.channels();
        const auto for_own_runs = [&](auto visit) {
#pragma unroll 1
          for (int channel = index % kLanes * kRunWidth; channel < channels; channel += kLanes * kRunWidth) {
            gemm::AccumulatorRun values[1];
            input.load(row, channel, min(kRunWidth, channels - channel), values[0]);
            visit(channel, min(kRunWidth, channels - channel), values);
          }
        };
        const auto mean_of = [&](auto term) {
          float sum = 0;
          for_own_runs([&](int, int count, gemm::AccumulatorRun(&values)[1]) {
#pragma unroll
            for (int i = 0; i < kRunWidth; ++i) sum += i < count ? term(values[0][i]) : 0.f;
          });
#pragma unroll
          for (int lanes = 1; lanes < kLanes; lanes *= 2)
            sum += __shfl_xor_sync(0xffu << (threadIdx.x & 24), sum, lanes);
          return sum / channels;
        };
        const float mean = mean_of([](float x) { return x; });
        const float factor = rsqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + epsilon);
        for_own_runs([&](int channel, int count, gemm::AccumulatorRun(&values)[1]) {
#pragma unroll
          for (float& x : values[0]) x = (x - mean) * factor;
          epilogue.store(channel, count, {row}, values);
        });
      });
}

namespace {

enum Input { kFeatures, kJoined, kCount, kScale, kBias, kResidual };

class ActivateRows final : public Operator {
 public:
  explicit ActivateRows(const Attributes& attributes)
      : function_(static_cast<RowFunction>(
            attributes.choice("function", {"none", "layer_norm", "elu", "sigmoid", "tanh", "hardswish"}))),
        parameter_(attributes.real("parameter")),
        activation_(Activation::from(attributes)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Shape output = joined_shape(in[kFeatures], in[kJoined], in[kCount]);
    fusion(in).check(output);
    return {output};
  }

  void launch(const Call& call) const override {
    const Tensors& in = call.inputs;
    const RowCount rows(in[kCount], in[kFeatures].size(0));
    dispatch_dtype(ActivateRowsTypes{}, in[kFeatures].type, [&](auto element) {
      using T = decltype(element);
      const JoinedRows<T> input(in[kFeatures], in[kJoined]);
      const gemm::FusedEpilogue<T> epilogue(fusion(in), call.outputs[0]);
      function_ == RowFunction::kLayerNorm ? normalise_rows(input, epilogue, rows, parameter_, call.stream)
                                           : map_rows(input, epilogue, rows, function_, parameter_, call.stream);
    });
  }

 private:
  Fusion fusion(const Tensors& in) const { return {in[kScale], in[kBias], in[kResidual], activation_}; }

  RowFunction function_;
  float parameter_;
  Activation activation_;
};

}  // namespace

OperatorSpec activate_rows_spec() {
  return {
      "TrtconvActivateRows",
      /*version=*/1,
      ActivateRowsTypes::all(),
      with_fusion({{"features", Role::kFeatures}, {"joined", Role::kFeatures, true}, {"count", Role::kIndices, true}}),
      {{"output", Role::kFeatures}},
      with_activation({{"function", "none"}, {"parameter", 0.f}}),
      make_operator<ActivateRows>};
}

}  // namespace trtconv
