// Sparse convolution of any kind, which the neighbour map decides.
#include "kernels/sparse_gemm.cuh"

namespace trtconv {
namespace {

using SparseConvTypes = FloatTypes;

enum Input { kFeatures, kMap, kWeight, kCount, kScale, kBias, kResidual, kOrder };

class SparseConv final : public Operator {
 public:
  explicit SparseConv(const Attributes& attributes)
      : channels_(attributes.integer("input_channels", 1)), activation_(Activation::from(attributes)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_gather(in[kFeatures], in[kMap], in[kCount], in[kWeight], in[kOrder]);
    in[kFeatures].require_shape({in[kFeatures].shape[0], channels_});
    in[kWeight].require_shape({in[kWeight].shape[0], in[kMap].shape[0], padded_channels(channels_)});
    const Shape output = {in[kMap].shape[1], in[kWeight].shape[0]};
    fusion(in).check(output);
    return {output};
  }

  size_t workspace_bytes(const Call& call) const override {
    return convolution_workspace_bytes(call.inputs[kFeatures], call.outputs[0]);
  }

  void launch(const Call& call) const override {
    const Tensors& in = call.inputs;
    Scratch scratch(call);
    const Tensor features = stage_input(in[kFeatures], scratch, call.stream);
    const int rows = static_cast<int>(in[kMap].size(1));
    dispatch_dtype(SparseConvTypes{}, features.type, [&](auto element) {
      using T = decltype(element);
      launch_sparse_gemm<T>(features, in[kMap], in[kCount], in[kOrder],
                            gemm::FusedEpilogue<T>(fusion(in), call.outputs[0]),
                            {call, in[kWeight], 1, channels_, rows, scratch, static_cast<bool>(in[kCount])});
    });
  }

 private:
  Fusion fusion(const Tensors& in) const { return {in[kScale], in[kBias], in[kResidual], activation_}; }

  int channels_;
  Activation activation_;
};

}  // namespace

OperatorSpec sparse_conv_spec() {
  return {"TrtconvSparseConv",
          /*version=*/3,  // 2 added SiLU, and 3 the order.
          SparseConvTypes::all(),
          with_fusion({{"features", Role::kFeatures},
                       {"map", Role::kIndices},
                       {"weight", Role::kWeights},
                       {"count", Role::kIndices, true}},
                      {{"order", Role::kIndices, true}}),
          {{"output", Role::kFeatures}},
          with_activation({"input_channels"}),
          make_operator<SparseConv>};
}

}  // namespace trtconv
