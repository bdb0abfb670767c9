// The groups of equal rows, in their sorted order, by one stable sort for each column from the last to the first.
#include "core/rows.h"
#include "kernels/groups.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

void group_equal_rows(const Call& call) {
  const RowCount rows(call.inputs[1], call.inputs[0].size(0));
  const int* data = call.inputs[0].as<int>();
  const int64_t width = call.inputs[0].size(1);
  Scratch scratch(call);
  GroupBuffers buffers(scratch, rows.capacity);
  for (int64_t column = width - 1; column >= 0; --column) {
    // Padding rows have the largest key, so they stay where they are.
    for_each(rows.capacity, call.stream,
             [=, keys = buffers.sorter.keys, order = buffers.sorter.values] __device__(int i) {
               const int row = column == width - 1 ? i : order[i];
               keys[i] = row < rows() ? data[row * width + column] ^ 0x80000000u : ~0u;
               order[i] = row;
             });
    buffers.sorter.sort(~0u, call.stream);
  }

  const int* order = buffers.sorter.values;
  int *firsts = call.outputs[0].as<int>(), *inverse = call.outputs[1].as<int>(), *sizes = call.outputs[2].as<int>();
  int *count = call.outputs[3].as<int>(), *starts = buffers.starts;
  compact(
      rows.capacity, buffers.counts, call.stream,
      [=] __device__(int i) -> int {
        if (i >= rows()) return 0;
        bool differs = i == 0;
        for (int64_t column = 0; column < width && !differs; ++column)
          differs = data[order[i] * width + column] != data[order[i - 1] * width + column];
        return differs;
      },
      [=] __device__(int i, int first, int before) {
        inverse[order[i]] = i < rows() ? before + first - 1 : 0;
        if (first) starts[before] = i;
      },
      [=] __device__(int groups) { *count = groups; });
  for_each(rows.capacity, call.stream, [=] __device__(int group) {
    const bool real = group < *count;
    firsts[group] = real ? order[starts[group]] : 0;
    sizes[group] = real ? (group + 1 < *count ? starts[group + 1] : rows()) - starts[group] : 0;
  });
}

namespace {

class UniqueRows final : public Operator {
 public:
  explicit UniqueRows(const Attributes&) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_rows(in[0], in[1]);
    require(in[0].size(1) >= 1 && in[0].size(1) <= 64, "keys must have from 1 to 64 columns");
    const Shape rows = {in[0].shape[0]};
    return {rows, rows, rows, {1}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    GroupBuffers(scratch, call.inputs[0].size(0));
    return scratch.used();
  }

  void launch(const Call& call) const override { group_equal_rows(call); }
};

}  // namespace

OperatorSpec unique_rows_spec() {
  return {"TrtconvUniqueRows",
          /*version=*/1,
          /*types=*/{},
          {{"keys", Role::kIndices}, {"count", Role::kIndices, true}},
          {{"firsts", Role::kIndices},
           {"inverse", Role::kIndices},
           {"sizes", Role::kIndices},
           {"output_count", Role::kIndices}},
          {},
          make_operator<UniqueRows>};
}

}  // namespace trtconv
