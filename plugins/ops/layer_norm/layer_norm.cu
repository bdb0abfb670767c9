// LayerNorm over the last axis, of the input plus an optional residual. TensorRT 8 has no such layer.
#include "core/operator.h"
#include "kernels/feature_map.cuh"
#include "kernels/gemm/per_channel.cuh"
#include "kernels/launching.cuh"

namespace trtconv {
namespace {

using LayerNormTypes = FloatTypes;

enum Input { kInput, kScale, kBias, kResidual };
constexpr int kNormThreads = 128;

template <class T>
struct NormRows {
  FeatureMap<T> input, residual, output;
  const float *scale, *bias;
  float epsilon;
  int count;
  int lanes;  // That share a row: a power of two, up to a warp.
};

// A row is read three times: for its mean, for its variance around that, and for the result. Each lane keeps its first
// run of channels, and L1 holds the others.
template <class T>
__global__ __launch_bounds__(kNormThreads) void normalise_rows(const __grid_constant__ NormRows<T> rows) {
  const int channels = rows.input.channels, first = threadIdx.x % rows.lanes * kRunWidth;
  const int64_t place = int64_t{blockIdx.x} * (kNormThreads / rows.lanes) + threadIdx.x / rows.lanes;
  const int row = static_cast<int>(place), end = place < rows.count ? channels : 0;
  const auto load = [&](int channel, gemm::AccumulatorRun& values) {
    const int count = min(kRunWidth, channels - channel);
    gemm::AccumulatorRun added = {};
    rows.input.load(row, channel, count, values);
    if (rows.residual.data) rows.residual.load(row, channel, count, added);
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) values[i] += added[i];
  };
  pdl_wait();
  gemm::AccumulatorRun kept = {};
  if (first < end) load(first, kept);
  // Calls `visit(channel, count, values)`.
  const auto for_each_own_run = [&](auto visit) {
    gemm::AccumulatorRun values[1];
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) values[0][i] = kept[i];
#pragma unroll 1
    for (int channel = first; channel < end; channel += rows.lanes * kRunWidth) {
      if (channel != first) load(channel, values[0]);
      visit(channel, min(kRunWidth, channels - channel), values);
    }
  };
  const auto mean_of = [&](auto term) {
    float sum = 0.f;
    for_each_own_run([&](int, int count, const gemm::AccumulatorRun(&values)[1]) {
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) sum += i < count ? term(values[0][i]) : 0.f;
    });
    for (int mask = 1; mask < rows.lanes; mask *= 2) sum += __shfl_xor_sync(~0u, sum, mask);
    return sum / channels;
  };
  const float mean = mean_of([](float x) { return x; });
  const float factor = rsqrtf(mean_of([=](float x) { return (x - mean) * (x - mean); }) + rows.epsilon);
  for_each_own_run([&](int channel, int count, gemm::AccumulatorRun(&values)[1]) {
#pragma unroll
    for (float& value : values[0]) value = (value - mean) * factor;
    gemm::scale_and_shift(rows.scale, rows.bias, channel, count, values);
    rows.output.store(row, channel, count, values[0]);
  });
}

Tensor as_matrix(Tensor tensor) {
  if (!tensor) return tensor;
  const int64_t channels = tensor.size(tensor.shape.rank() - 1), count = tensor.volume() / channels;
  require(count <= INT32_MAX, tensor.name, " has 2^31 rows or more. Split the batch");
  tensor.shape = {count, channels};
  return tensor;
}

class LayerNorm final : public Operator {
 public:
  explicit LayerNorm(const Attributes& attributes) : epsilon_(attributes.real("epsilon")) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Shape& shape = in[kInput].shape;
    require(shape.rank() >= 1, "input must have at least one axis");
    in[kScale].require_shape({shape[shape.rank() - 1]});
    in[kBias].require_shape({shape[shape.rank() - 1]});
    in[kResidual].require_shape(shape);
    return {shape};
  }

  void launch(const Call& call) const override {
    const Tensor input = as_matrix(call.inputs[kInput]);
    int lanes = 1;
    while (lanes < 32 && lanes * kRunWidth < input.size(1)) lanes *= 2;
    dispatch_dtype(LayerNormTypes{}, input.type, [&](auto element) {
      using Map = FeatureMap<decltype(element)>;
      const NormRows<decltype(element)> rows = {Map(input),
                                                Map(as_matrix(call.inputs[kResidual])),
                                                Map(as_matrix(call.outputs[0])),
                                                call.inputs[kScale].as<float>(),
                                                call.inputs[kBias].as<float>(),
                                                epsilon_,
                                                static_cast<int>(input.size(0)),
                                                lanes};
      launch_kernel(normalise_rows<decltype(element)>, {block_count(input.size(0) * lanes, kNormThreads), kNormThreads},
                    call.stream, rows);
    });
  }

 private:
  float epsilon_;
};

}  // namespace

OperatorSpec layer_norm_spec() {
  return {"TrtconvLayerNorm",
          /*version=*/1,
          LayerNormTypes::all(),
          {{"input", Role::kFeatures, false, /*channels_first=*/false},
           {"scale", Role::kFloats},
           {"bias", Role::kFloats, true},
           {"residual", Role::kFeatures, true, /*channels_first=*/false}},
          {{"output", Role::kFeatures, false, /*channels_first=*/false}},
          {{"epsilon", 1e-5f}},
          make_operator<LayerNorm>};
}

}  // namespace trtconv
