// A stable sort of lists by keys of several int32 digits, and the keys of floats.
#include "kernels/sites.cuh"
#include "kernels/sorting.h"

namespace trtconv {

// One radix sort for each digit from the last to the first, and then one by list.
void sort_lists(const Call& call, bool descending, int leading_bits) {
  const Tensor& input = call.inputs[0];
  const int64_t lists = input.size(0), items = lists * input.size(1), digits = input.size(2);
  const RowCount rows(call.inputs[1], input.size(1));
  const Divisor length(input.size(1));
  const int* data = input.as<int>();
  Scratch scratch(call);
  PairSorter sorter(scratch, items);
  const bool list_fits = (lists - 1) << leading_bits <= UINT32_MAX;
  for (int64_t digit = digits - 1; digit >= (list_fits ? 0 : -1); --digit) {
    const int bits = digit > 0 ? 32 : digit == 0 ? leading_bits : 0;
    const int64_t values = int64_t{1} << bits, list_step = digit == (list_fits ? 0 : -1) ? values : 0;
    for_each(items, call.stream, [=, keys = sorter.keys, order = sorter.values] __device__(int i) {
      const int item = digit == digits - 1 ? i : order[i];
      const auto [list, place] = length.divide(item);
      int64_t key = values - 1;  // So the padding stays at the end of its list.
      if (bits > 0 && place < rows()) {
        const int64_t biased = max(int64_t{0}, min(data[item * digits + digit] + values / 2, values - 1));
        key = descending ? values - 1 - biased : biased;
      }
      keys[i] = static_cast<uint32_t>(list * list_step + key), order[i] = item;
    });
    sorter.sort(static_cast<uint32_t>((lists - 1) * list_step + values - 1), call.stream);
  }
  for_each(items, call.stream, [=, order = sorter.values, output = call.outputs[0].as<int>()] __device__(int i) {
    output[i] = length.divide(order[i]).remainder;
  });
}

// The bits of the magnitude, with the number's sign.
void make_float_keys(const Call& call) {
  for_each(call.inputs[0].volume(), call.stream,
           [input = call.inputs[0].as<int>(), keys = call.outputs[0].as<int>()] __device__(int64_t i) {
             constexpr int kInfinity = 0x7f800000;
             const int magnitude = input[i] & INT32_MAX;
             keys[i] = magnitude > kInfinity ? INT32_MAX : input[i] < 0 ? -magnitude : magnitude;
           });
}

namespace {

class SortRows final : public Operator {
 public:
  explicit SortRows(const Attributes& attributes)
      : descending_(attributes.flag("descending")), leading_bits_(attributes.integer("leading_bits", 1, 32)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[0].require_rank(3);
    in[1].require_shape({1});
    require(in[0].size(2) >= 1 && in[0].size(2) <= 64, "keys must have from 1 to 64 digits");
    return {{in[0].shape[0], in[0].shape[1]}};
  }

  size_t workspace_bytes(const Call& call) const override {
    const int64_t items = call.outputs[0].volume();
    require(items < INT32_MAX, "there are too many items to sort");
    Scratch scratch;
    PairSorter(scratch, items);
    return scratch.used();
  }

  void launch(const Call& call) const override { sort_lists(call, descending_, leading_bits_); }

 private:
  bool descending_;
  int leading_bits_;
};

class FloatKeys final : public Operator {
 public:
  explicit FloatKeys(const Attributes&) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override { return {in[0].shape}; }
  void launch(const Call& call) const override { make_float_keys(call); }
};

}  // namespace

OperatorSpec sort_rows_spec() {
  return {"TrtconvSortRows",
          /*version=*/1,
          /*types=*/{},
          {{"keys", Role::kIndices}, {"count", Role::kIndices, true}},
          {{"order", Role::kIndices}},
          {{"descending", 0}, {"leading_bits", 32}},
          make_operator<SortRows>};
}

OperatorSpec float_keys_spec() {
  return {"TrtconvFloatKeys",
          /*version=*/1,
          /*types=*/{},       {{"input", Role::kFloats}}, {{"keys", Role::kIndices}}, {}, make_operator<FloatKeys>};
}

}  // namespace trtconv
