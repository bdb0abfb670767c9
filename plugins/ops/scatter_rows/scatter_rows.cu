// Reduces the rows that an index sends to each row of the output. A stable sort fixes the order of every sum.
#include "core/rows.h"
#include "kernels/groups.cuh"
#include "kernels/row_runs.cuh"

namespace trtconv {

using ScatterRowsTypes = FloatTypes;

enum ScatterInput { kScatterBase, kScatterFeatures, kScatterIndex, kScatterCount, kScatterBaseCount };
enum class Reduction { kSum, kMean, kMax, kMin, kLast };

// With this many rows for each output, as in global pooling, a block shares an output's work.
constexpr int kRowsForABlock = 256, kReduceThreads = 256;

template <class T>
struct Segments {
  // NaN wins a maximum and a minimum.
  __device__ double operator()(double a, double b) const {
    if (reduction == Reduction::kMax) return a > b || isnan(a) ? a : b;
    if (reduction == Reduction::kMin) return a < b || isnan(a) ? a : b;
    return a + b;
  }

  // Takes every `step`-th of the row's sources, from `lane` on. Gives how many sources the row has.
  __device__ int gather(int row, int channel, int count, int lane, int step, double (&partial)[kRunWidth]) const {
    int first = lower_bound(keys, 0, sources(), row);
    const int end = lower_bound(keys, first, sources(), row + 1);
    if (reduction == Reduction::kLast) first = max(first, end - 1);
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i)
      partial[i] = reduction == Reduction::kMax ? -INFINITY : reduction == Reduction::kMin ? INFINITY : 0;
    for (int source = first + lane; source < end; source += step) {
      float values[kRunWidth];
      features.load(order[source], channel, count, values);
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) partial[i] = (*this)(partial[i], values[i]);
    }
    return end - first;
  }

  __device__ void store(int row, int channel, int count, int taken, const double (&reduced)[kRunWidth]) const {
    float values[kRunWidth];
    base.load(row, channel, count, values);
    const bool joins = include_base && reduction != Reduction::kLast;
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) {
      const double all = joins ? (*this)(reduced[i], values[i]) : reduced[i];
      if (taken) values[i] = static_cast<float>(reduction == Reduction::kMean ? all / (taken + joins) : all);
    }
    output.store(row, channel, count, values);
  }

  FeatureMap<T> base, features, output;
  RowCount sources, rows;
  const uint32_t* keys;
  const int* order;
  Reduction reduction;
  bool include_base;
};

template <class T>
__global__ __launch_bounds__(kReduceThreads) void reduce_long_segments(const Segments<T> segments, int runs) {
  pdl_wait();
  using Reduce = cub::BlockReduce<double, kReduceThreads>;
  __shared__ typename Reduce::TempStorage storage[kRunWidth];
  const int row = blockIdx.x / runs, channel = blockIdx.x % runs * kRunWidth;
  const int count = min(kRunWidth, segments.output.channels - channel);
  if (row >= segments.rows()) return;
  double partial[kRunWidth];
  const int taken = segments.gather(row, channel, count, threadIdx.x, kReduceThreads, partial);
#pragma unroll
  for (int i = 0; i < kRunWidth; ++i) partial[i] = Reduce(storage[i]).Reduce(partial[i], segments);
  if (threadIdx.x == 0) segments.store(row, channel, count, taken, partial);
}

template <class T>
void reduce_segments(const Call& call, Reduction reduction, bool include_base) {
  const Tensors& in = call.inputs;
  const RowCount sources(in[kScatterCount], in[kScatterIndex].size(0));
  const RowCount rows(in[kScatterBaseCount], in[kScatterBase].size(0));
  const int* index = in[kScatterIndex].as<int>();
  const uint32_t nowhere = rows.capacity;
  Scratch scratch(call);
  PairSorter sorter(scratch, sources.capacity);
  for_each(sources.capacity, call.stream, [=, keys = sorter.keys, order = sorter.values] __device__(int i) {
    keys[i] = i < sources() ? min(static_cast<uint32_t>(index[i]), nowhere) : nowhere;
    order[i] = i;
  });
  sorter.sort(nowhere, call.stream);

  const FeatureMap<T> base(in[kScatterBase]), features(in[kScatterFeatures]), output(call.outputs[0]);
  const Segments<T> segments = {base,        features,      output,    sources,     rows,
                                sorter.keys, sorter.values, reduction, include_base};
  if (sources.capacity / kRowsForABlock >= rows.capacity) {
    const int runs = ceil_div(output.channels, kRunWidth);
    launch_kernel(reduce_long_segments<T>, {block_count(int64_t{rows.capacity} * runs, 1), kReduceThreads}, call.stream,
                  segments, runs);
    return;
  }
  for_each_row_run(rows, output.channels, call.stream, [=] __device__(int row, int channel, int count) {
    double reduced[kRunWidth];
    const int taken = segments.gather(row, channel, count, 0, 1, reduced);
    segments.store(row, channel, count, taken, reduced);
  });
}

namespace {

class ScatterRows final : public Operator {
 public:
  explicit ScatterRows(const Attributes& attributes)
      : reduction_(static_cast<Reduction>(attributes.choice("reduction", {"sum", "mean", "max", "min", "last"}))),
        include_base_(attributes.flag("include_base")) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_rows(in[kScatterBase], in[kScatterBaseCount]);
    check_rows(in[kScatterFeatures], in[kScatterCount]);
    in[kScatterIndex].require_rank(1);
    in[kScatterFeatures].require_shape({in[kScatterIndex].shape[0], in[kScatterBase].shape[1]});
    return {in[kScatterBase].shape};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    PairSorter(scratch, call.inputs[kScatterIndex].size(0));
    return scratch.used();
  }

  void launch(const Call& call) const override {
    dispatch_dtype(ScatterRowsTypes{}, call.outputs[0].type,
                   [&](auto element) { reduce_segments<decltype(element)>(call, reduction_, include_base_); });
  }

 private:
  Reduction reduction_;
  bool include_base_;
};

}  // namespace

OperatorSpec scatter_rows_spec() {
  return {"TrtconvScatterRows",
          /*version=*/1,
          ScatterRowsTypes::all(),
          {{"base", Role::kFeatures},
           {"features", Role::kFeatures},
           {"index", Role::kIndices},
           {"count", Role::kIndices, true},
           {"base_count", Role::kIndices, true}},
          {{"output", Role::kFeatures}},
          {{"reduction", "sum"}, {"include_base", 0}},
          make_operator<ScatterRows>};
}

}  // namespace trtconv
