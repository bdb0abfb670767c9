// Sparse convolution of any kind, which the neighbour map decides.
#include "kernels/sparse/kernel_table.cuh"

namespace trtconv {
namespace {

using SparseConvTypes = FloatTypes;

enum Input { kFeatures, kMap, kWeight, kCount, kScale, kBias, kResidual, kOrder, kJoined };

class SparseConv final : public Operator {
 public:
  explicit SparseConv(const Attributes& attributes)
      : channels_(attributes.integer("input_channels", 1)),
        lines_(attributes.flag("lines")),
        usual_rows_(attributes.integer("usual_rows", 0, 1 << 28)),
        activation_(Activation::from(attributes)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    gather(in).check(in[kWeight]);
    const int64_t joined = in[kJoined] ? in[kJoined].size(1) : 0;
    require(!in[kJoined] || (joined > 0 && joined < channels_ && (joined | channels_) % kChannelAlignment == 0),
            "joined tensors must each have a multiple of 8 channels");
    in[kFeatures].require_shape({in[kFeatures].shape[0], channels_ - joined});
    in[kWeight].require_shape(in[kWeight].shape.with(2, padded_channels(channels_)));
    const Shape output = {gather(in).rows(), in[kWeight].shape[0]};
    fusion(in).check(output);
    return {output};
  }

  size_t workspace_bytes(const Call& call) const override {
    return convolution_workspace_bytes(call.inputs[kFeatures], call.outputs[0]);
  }

  void launch(const Call& call) const override {
    const Tensors& in = call.inputs;
    Scratch scratch(call);
    sparse::Gather staged = gather(in);
    staged.features = stage_input(in[kFeatures], scratch, call.stream);
    dispatch_dtype(SparseConvTypes{}, staged.features.type, [&](auto element) {
      using T = decltype(element);
      sparse::convolve<T>({call, staged, in[kWeight], channels_, usual_rows_, scratch},
                          gemm::FusedEpilogue<T>(fusion(in), call.outputs[0]));
    });
  }

 private:
  sparse::Gather gather(const Tensors& in) const {
    return {in[kFeatures], in[kJoined], in[kMap], in[kCount], in[kOrder], lines_};
  }
  Fusion fusion(const Tensors& in) const { return {in[kScale], in[kBias], in[kResidual], activation_}; }

  int channels_;
  bool lines_;
  int usual_rows_;
  Activation activation_;
};

}  // namespace

OperatorSpec sparse_conv_spec() {
  return {"TrtconvSparseConv",
          /*version=*/4,  // 2 added SiLU, 3 the order, and 4 `joined`, `lines`, `usual_rows` and layers without a map.
          SparseConvTypes::all(),
          with_fusion({{"features", Role::kFeatures},
                       {"map", Role::kIndices, true},
                       {"weight", Role::kWeights},
                       {"count", Role::kIndices, true}},
                      {{"order", Role::kIndices, true}, {"joined", Role::kFeatures, true}}),
          {{"output", Role::kFeatures}},
          with_activation({"input_channels", {"lines", 0}, {"usual_rows", 0}}),
          make_operator<SparseConv>};
}

}  // namespace trtconv
