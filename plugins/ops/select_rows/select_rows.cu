// The numbers of the rows that a mask keeps, in their order. Zeros follow them, so that a gather stays in bounds.
#include "core/rows.h"
#include "kernels/compaction.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

void list_kept_rows(const Call& call) {
  const RowCount rows(call.inputs[1], call.inputs[0].size(0));
  const int* mask = call.inputs[0].as<int>();
  int *kept = call.outputs[0].as<int>(), *count = call.outputs[1].as<int>();
  compact(
      rows.capacity, Scratch(call).take<int>(compaction_counts(rows.capacity)), call.stream,
      [=] __device__(int row) -> int { return row < rows() && mask[row] != 0; },
      [=] __device__(int row, int keeps, int before) {
        kept[keeps ? before : rows.capacity - 1 - (row - before)] = keeps ? row : 0;
      },
      [=] __device__(int total) { *count = total; });
}

namespace {

class SelectRows final : public Operator {
 public:
  explicit SelectRows(const Attributes&) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[0].require_rank(1);
    in[1].require_shape({1});
    return {in[0].shape, {1}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    scratch.take<int>(compaction_counts(call.inputs[0].size(0)));
    return scratch.used();
  }

  void launch(const Call& call) const override { list_kept_rows(call); }
};

}  // namespace

OperatorSpec select_rows_spec() {
  return {"TrtconvSelectRows",
          /*version=*/1,
          /*types=*/{},
          {{"mask", Role::kIndices}, {"count", Role::kIndices, true}},
          {{"rows", Role::kIndices}, {"output_count", Role::kIndices}},
          {},
          make_operator<SelectRows>};
}

}  // namespace trtconv
