// Sparse convolution of INT8 rows and weights, with sums in int32.
#include "kernels/sparse/kernel_table.cuh"
#include "ops/sparse_conv_int8/epilogue.cuh"

namespace trtconv {
namespace {

constexpr Precision kInt8Products = {"int8", DataType::kInt8, true, 75};
constexpr int64_t kMostProducts = INT32_MAX / (128 * 128);

enum Input { kFeatures, kMap, kWeight, kCount, kResidual, kPackedResidual, kScale, kBias, kOrder };

class SparseConvInt8 final : public Operator {
 public:
  explicit SparseConvInt8(const Attributes& attributes)
      : residual_step_(step_from(attributes, "residual_step")),
        output_step_(step_from(attributes, "output_step")),
        float_output_(attributes.flag("float_output")),
        lines_(attributes.flag("lines")),
        usual_rows_(attributes.integer("usual_rows", 0, 1 << 28)),
        activation_(Activation::from(attributes)) {
    require(float_output_ || output_step_ > 0, "it needs 'float_output' or an 'output_step'");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    gather(in).check(in[kWeight]);
    const Dim words = in[kWeight].shape[2];
    require(words.value() % 4 == 0, "a packed row must have a multiple of 4 words");
    require(4 * in[kWeight].volume(1) <= kMostProducts && in[kWeight].bytes() <= INT32_MAX,
            "the weight is too large for sums in int32");
    in[kFeatures].require_shape({in[kFeatures].shape[0], words});
    const Shape floats = {gather(in).rows(), in[kWeight].shape[0]}, packed = {floats[0], packed_words(floats[1])};
    fusion(in).check(floats);
    in[kPackedResidual].require_shape(packed);
    require(!in[kPackedResidual] || residual_step_ > 0, "a packed residual needs a 'residual_step'");
    const Shape unused = {1, 1};
    return {float_output_ ? floats : unused, output_step_ > 0 ? packed : unused};
  }

  size_t workspace_bytes(const Call& call) const override {
    return convolution_workspace_bytes(as_int8(call.inputs[kFeatures]), call.outputs[float_output_ ? 0 : 1]);
  }

  void launch(const Call& call) const override {
    const Tensors& in = call.inputs;
    sparse::Gather bytes = gather(in);
    if (bytes.rows().value() == 0) return;
    bytes.features = as_int8(in[kFeatures]);
    const Tensor weight = as_int8(in[kWeight]);
    const Int8Epilogue epilogue(
        fusion(in), in[kPackedResidual] ? PackedRows(in[kPackedResidual], residual_step_) : PackedRows(),
        float_output_ ? call.outputs[0] : Tensor(),
        output_step_ > 0 ? PackedRows(call.outputs[1], output_step_) : PackedRows(), static_cast<int>(weight.size(0)));
    Call products = call;
    products.precision = kInt8Products;
    sparse::convolve<int8_t>({products, bytes, weight, static_cast<int>(weight.size(2)), usual_rows_, Scratch(call)},
                             epilogue);
  }

 private:
  sparse::Gather gather(const Tensors& in) const {
    return {in[kFeatures], {}, in[kMap], in[kCount], in[kOrder], lines_};
  }
  Fusion fusion(const Tensors& in) const { return {in[kScale], in[kBias], in[kResidual], activation_}; }

  float residual_step_, output_step_;
  bool float_output_, lines_;
  int usual_rows_;
  Activation activation_;
};

}  // namespace

OperatorSpec sparse_conv_int8_spec() {
  return {"TrtconvSparseConvInt8",
          /*version=*/3,  // 2 added the order, and 3 `lines`, `usual_rows` and layers without a map.
          FloatTypes::all(),
          {{"packed_features", Role::kIndices},
           {"map", Role::kIndices, true},
           {"packed_weight", Role::kIndices},
           {"count", Role::kIndices, true},
           {"residual", Role::kFeatures, true},
           {"packed_residual", Role::kIndices, true},
           {"scale", Role::kFloats, true},
           {"bias", Role::kFloats, true},
           {"order", Role::kIndices, true}},
          {{"output", Role::kFeatures}, {"packed", Role::kIndices}},
          with_activation(
              {{"residual_step", 0.f}, {"output_step", 0.f}, {"float_output", 1}, {"lines", 0}, {"usual_rows", 0}}),
          make_operator<SparseConvInt8>};
}

}  // namespace trtconv
