// Max pooling over pairs of an input row and an output row.
//
// Each output walks a list of its pairs. Unsorted pairs are linked in whatever order they arrive, which cannot show,
// since a tie goes to the lowest pair. Sorted pairs are such lists already.
#include "core/rows.h"
#include "kernels/map_runs.cuh"
#include "kernels/workspace.h"

namespace trtconv {

using DirectMaxPoolTypes = FloatTypes;

enum PoolInput { kPoolInMap, kPoolOutMap, kPoolFeatures, kPoolLike };

struct PairLists {
  PairLists(Scratch& scratch, const Call& call, bool sorted)
      : in_map(call.inputs[kPoolInMap].as<int>()),
        out_map(call.inputs[kPoolOutMap].as<int>()),
        pairs(static_cast<int>(call.inputs[kPoolInMap].size(0))),
        sorted(sorted),
        heads(scratch.take<int>(call.outputs[0].size(0) + 1)),
        links(scratch.take<int>(sorted ? 0 : pairs)) {}

  // -1 follows the last pair.
  __device__ int next(int pair, int row) const {
    if (!sorted) return links[pair];
    return pair + 1 < pairs && out_map[pair + 1] == row ? pair + 1 : -1;
  }

  const int *in_map, *out_map;
  int pairs;
  bool sorted;
  int *heads, *links;
};

template <class T>
void pool_pairs(const Call& call, bool sorted, bool argmax_rows) {
  Scratch scratch(call);
  const PairLists lists(scratch, call, sorted);
  const uint32_t input_rows = call.inputs[kPoolFeatures].size(0), output_rows = call.outputs[0].size(0);
  fill_ints(lists.heads, output_rows, -1, call.stream);
  for_each(lists.pairs, call.stream, [=] __device__(int pair) {
    const uint32_t row = lists.out_map[pair];
    if (row >= output_rows) return;
    if (!sorted) {
      lists.links[pair] = atomicExch(lists.heads + row, pair);
    } else if (pair == 0 || lists.out_map[pair - 1] != row) {
      lists.heads[row] = pair;
    }
  });

  const FeatureMap<T> input(call.inputs[kPoolFeatures]), output(call.outputs[0]);
  int* argmax = call.outputs[1].as<int>();
  for_each_run(call.outputs[0], call.stream, [=] __device__(int row, int channel, int count) {
    float best[kRunWidth];
    int winners[kRunWidth];
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) best[i] = -INFINITY, winners[i] = INT32_MAX;
    int pair = lists.heads[row];
    uint32_t source = pair >= 0 ? lists.in_map[pair] : 0;
    while (pair >= 0) {
      // The next pair is looked up while this one's features are on their way.
      const int following = lists.next(pair, row);
      const uint32_t following_source = lists.in_map[max(following, 0)];
      if (source < input_rows) {
        float values[kRunWidth];
        input.load(source, channel, count, values);
        bool any_nan = false;
#pragma unroll
        for (int i = 0; i < kRunWidth; ++i) {
          const bool wins = (values[i] > best[i]) | ((values[i] == best[i]) & (pair < winners[i]));
          best[i] = wins ? values[i] : best[i], winners[i] = wins ? pair : winners[i];
          any_nan |= isnan(values[i]);
        }
        if (__builtin_expect(any_nan, false)) {
#pragma unroll
          for (int i = 0; i < kRunWidth; ++i) {
            if (isnan(values[i]) && (pair < winners[i] || !isnan(best[i]))) best[i] = values[i], winners[i] = pair;
          }
        }
      }
      pair = following, source = following_source;
    }
    const bool empty = winners[0] == INT32_MAX;
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) {
      const int winner = empty ? 0 : lists.in_map[winners[i]];
      winners[i] = empty ? -1 : argmax_rows ? winner : winner * input.channels + channel + i;
      if (empty) best[i] = 0.f;
    }
    output.store(row, channel, count, best);
    int* indices = argmax + int64_t{row} * input.channels + channel;
    if (input.channels % kRunWidth == 0) {
      reinterpret_cast<int4*>(indices)[0] = {winners[0], winners[1], winners[2], winners[3]};
      reinterpret_cast<int4*>(indices)[1] = {winners[4], winners[5], winners[6], winners[7]};
    } else {
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) {
        if (i < count) indices[i] = winners[i];
      }
    }
  });
}

namespace {

class DirectMaxPool final : public Operator {
 public:
  explicit DirectMaxPool(const Attributes& attributes)
      : rows_(attributes.integer("out_rows", 0, 1 << 30)),
        sorted_(attributes.flag("is_sorted")),
        argmax_rows_(attributes.flag("argmax_rows")) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_rows(in[kPoolFeatures], {});
    in[kPoolInMap].require_rank(1);
    in[kPoolOutMap].require_shape(in[kPoolInMap].shape);
    in[kPoolLike].require_rank(1);
    for (const Dim& size : {in[kPoolInMap].shape[0], argmax_rows_ ? Dim(0) : in[kPoolFeatures].shape.volume()}) {
      require(!size.known() || size.value() < INT32_MAX,
              "the pairs, or the features that an int32 argmax numbers, are 2^31 or more");
    }
    const Shape output = {in[kPoolLike] ? in[kPoolLike].shape[0] : Dim(rows_), in[kPoolFeatures].shape[1]};
    return {output, output};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    PairLists(scratch, call, sorted_);
    return scratch.used();
  }

  void launch(const Call& call) const override {
    dispatch_dtype(DirectMaxPoolTypes{}, call.outputs[0].type,
                   [&](auto element) { pool_pairs<decltype(element)>(call, sorted_, argmax_rows_); });
  }

 private:
  int rows_;
  bool sorted_, argmax_rows_;
};

}  // namespace

OperatorSpec direct_max_pool_spec() {
  return {"TrtconvDirectMaxPool",
          /*version=*/1,
          DirectMaxPoolTypes::all(),
          {{"in_map", Role::kIndices},
           {"out_map", Role::kIndices},
           {"features", Role::kFeatures},
           {"like", Role::kIndices, true}},
          {{"output", Role::kFeatures}, {"argmax", Role::kIndices}},
          {{"out_rows", 0}, {"is_sorted", 0}, {"argmax_rows", 0}},
          make_operator<DirectMaxPool>};
}

}  // namespace trtconv
