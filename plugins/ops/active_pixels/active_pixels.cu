// Lists a mask's pixels: the active ones first and in order, and the others from the end backwards.
#include "core/convolution.h"
#include "kernels/compaction.cuh"

namespace trtconv {

void list_active_pixels(const int* mask, int64_t size, int* pixels, int* count, int* counts, cudaStream_t stream) {
  compact(
      size, counts, stream, [=] __device__(int pixel) -> int { return mask[pixel] != 0; },
      [=] __device__(int pixel, int active, int rank) { pixels[active ? rank : size - 1 - (pixel - rank)] = pixel; },
      [=] __device__(int total) { *count = total; });
}

namespace {

class ActivePixels final : public Operator {
 public:
  explicit ActivePixels(const Attributes&) {}

  std::vector<Shape> output_shapes(const Tensors& inputs) const override {
    const Tensor& mask = inputs[0];
    mask.require_rank(4);
    mask.require_shape(mask.shape.with(1, 1));
    require_countable_pixels(mask.shape);
    return {mask.shape, {1}};
  }

  size_t workspace_bytes(const Call& call) const override {
    return compaction_counts(call.inputs[0].volume()) * sizeof(int);
  }

  void launch(const Call& call) const override {
    list_active_pixels(call.inputs[0].as<int>(), call.inputs[0].volume(), call.outputs[0].as<int>(),
                       call.outputs[1].as<int>(), static_cast<int*>(call.workspace), call.stream);
  }
};

}  // namespace

OperatorSpec active_pixels_spec() {
  return {"TrtconvActivePixels",
          /*version=*/1,
          /*types=*/{},
          {{"mask", Role::kIndices}},
          {{"pixels", Role::kIndices}, {"count", Role::kIndices}},
          {},
          make_operator<ActivePixels>};
}

}  // namespace trtconv
