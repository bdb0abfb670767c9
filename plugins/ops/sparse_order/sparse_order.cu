// A neighbour map's rows sorted by their taps, for all the layers that use the map.
#include "core/rows.h"
#include "kernels/row_order.h"
#include "ops/sparse_order/chunks.cuh"

namespace trtconv {
namespace {

enum Input { kMap, kCount };

class SparseOrder final : public Operator {
 public:
  explicit SparseOrder(const Attributes& attributes) : sorts_all_(attributes.flag("sorts_all")) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[kMap].require_rank(2);
    in[kCount].require_shape({1});
    const Dim& taps = in[kMap].shape[0];
    require(!taps.known() || (taps.value() >= 1 && taps.value() <= kMostSortedTaps), "a map to sort has 1 to ",
            kMostSortedTaps, " taps");
    const Shape order = in[kMap].shape.with(0, taps + 2);
    require(!order.volume().known() || order.volume().value() <= INT32_MAX, "the map is too large to sort");
    return {order};
  }

  void launch(const Call& call) const override {
    (sorts_all_ ? order_rows : chunks::order_rows)(call.inputs[kMap], call.inputs[kCount], call.outputs[0].as<int>(),
                                                   call.stream);
  }

 private:
  bool sorts_all_;
};

}  // namespace

OperatorSpec sparse_order_spec() {
  return {"TrtconvSparseOrder",
          /*version=*/2,  // 2 added `sorts_all`.
          /*types=*/{},
          {{"map", Role::kIndices}, {"count", Role::kIndices, true}},
          {{"order", Role::kIndices}},
          {{"sorts_all", 0}},
          make_operator<SparseOrder>};
}

}  // namespace trtconv
