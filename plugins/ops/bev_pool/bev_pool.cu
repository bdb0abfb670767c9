// BEV pooling: each cell sums depth * features over its points, and that product is never stored.
//
// The points are sorted by their cells, which fixes the order of every sum. Cells near a camera have a thousand points
// and most have none, so each aligned chunk of points that lies within one cell is summed first, by threads of its own.
#include <cub/thread/thread_search.cuh>

#include "core/rows.h"
#include "kernels/row_runs.cuh"
#include "kernels/sorting.h"

namespace trtconv {

using BevPoolTypes = FloatTypes;

enum BevPoolInput { kBevDepth, kBevFeatures, kBevDepthIndex, kBevFeatureIndex, kBevCells, kBevCount, kBevLike };

constexpr int kChunkPoints = 32;
constexpr int kPointsInFlight = 4;

struct BevPoolBuffers {
  BevPoolBuffers(Scratch& scratch, const Call& call, bool is_sorted) {
    const int64_t points = call.inputs[kBevCells].size(0);
    starts = scratch.take<int>(call.outputs[0].size(0) + 1);
    chunk_sums = scratch.take<float>(points / kChunkPoints * padded_channels(call.outputs[0].size(1)));
    if (is_sorted) return;
    sorter.emplace(scratch, points);
    depth_index = scratch.take<int>(points), feature_index = scratch.take<int>(points);
  }

  int* starts;  // Each cell's first point, and then the end of the last cell.
  float* chunk_sums;
  std::optional<PairSorter> sorter;
  int *depth_index = nullptr, *feature_index = nullptr;
};

// Those outside the grid come before or after all the others.
struct SortedPoints {
  const int *depth_index, *feature_index, *cells;
  RowCount count;
};

SortedPoints sort_points(const Call& call, BevPoolBuffers& buffers) {
  const Tensors& in = call.inputs;
  const SortedPoints given = {in[kBevDepthIndex].as<int>(), in[kBevFeatureIndex].as<int>(), in[kBevCells].as<int>(),
                              RowCount(in[kBevCount], in[kBevCells].size(0))};
  if (!buffers.sorter || given.count.capacity == 0) return given;
  PairSorter& sorter = *buffers.sorter;
  const uint32_t outside = call.outputs[0].size(0);
  for_each(given.count.capacity, call.stream, [=, keys = sorter.keys, order = sorter.values] __device__(int i) {
    keys[i] = i < given.count() ? min(static_cast<uint32_t>(given.cells[i]), outside) : outside;
    order[i] = i;
  });
  sorter.sort(outside, call.stream);
  int *depth_index = buffers.depth_index, *feature_index = buffers.feature_index;
  for_each_counted(given.count.capacity, call.stream, given.count, [=, order = sorter.values] __device__(int i) {
    const int point = order[i];
    depth_index[i] = given.depth_index[point], feature_index[i] = given.feature_index[point];
  });
  return {depth_index, feature_index, reinterpret_cast<const int*>(sorter.keys), given.count};
}

template <class T>
struct PointProducts {
  // Adds a run of channels of the points from `first` to `end`. A point with an index out of range is skipped.
  __device__ void add(int first, int end, int channel, float (&sums)[kRunWidth]) const {
    for (; first < end; first += kPointsInFlight) {
      int rows[kPointsInFlight];
      float weights[kPointsInFlight];
#pragma unroll
      for (int i = 0; i < kPointsInFlight; ++i) {
        const int point = min(first + i, end - 1);
        const uint32_t bin = __ldg(points.depth_index + point), row = __ldg(points.feature_index + point);
        const bool exists = first + i < end && bin < bins && row < feature_rows;
        rows[i] = exists ? static_cast<int>(row) : -1;
        weights[i] = float(__ldg(depth + (exists ? bin : 0)));
      }
      features.load_whole(rows, channel).for_each([&](int i, int within, float value) {
        if (rows[i] >= 0) sums[within] = fmaf(weights[i], value, sums[within]);
      });
    }
  }

  SortedPoints points;
  const T* depth;
  FeatureMap<T> features;
  uint32_t bins, feature_rows;
};

template <class T>
void pool_points(const Call& call, bool is_sorted) {
  Scratch scratch(call);
  BevPoolBuffers buffers(scratch, call, is_sorted);
  const Tensor depth = call.inputs[kBevDepth], features = stage_input(call.inputs[kBevFeatures], scratch, call.stream);
  SortedPoints points = sort_points(call, buffers);
  // A skipped point still reads the first depth and the first row.
  if (depth.size(0) == 0 || features.size(0) == 0) points.count.capacity = 0;
  const PointProducts<T> products = {points, depth.as<T>(), FeatureMap<T>(features),
                                     static_cast<uint32_t>(depth.size(0)), static_cast<uint32_t>(features.size(0))};
  const FeatureMap<T> output(call.outputs[0]);
  const RowCount cells({}, call.outputs[0].size(0)), chunks({}, points.count.capacity / kChunkPoints);
  const FeatureMap<float> chunk_sums(
      Tensor{{chunks.capacity, output.pitch}, DataType::kFloat, Layout::kLinear, buffers.chunk_sums});
  int* starts = buffers.starts;

  for_each(cells.capacity + 1, call.stream,
           [=] __device__(int cell) { starts[cell] = cub::LowerBound(points.cells, points.count(), cell); });
  for_each_row_run(chunks, output.channels, call.stream, [=] __device__(int chunk, int channel, int) {
    const int first = chunk * kChunkPoints, end = first + kChunkPoints;
    if (end > products.points.count()) return;
    const int cell = products.points.cells[first];
    if (cell != products.points.cells[end - 1] || cell < 0 || cell >= cells.capacity) return;
    float sums[kRunWidth] = {};
    products.add(first, end, channel, sums);
    chunk_sums.store_whole<1>({chunk}, channel, reinterpret_cast<const float (&)[1][kRunWidth]>(sums));
  });
  for_each_row_run(cells, output.channels, call.stream, [=] __device__(int cell, int channel, int count) {
    const int first = starts[cell], end = starts[cell + 1];
    const int first_chunk = ceil_div(first, kChunkPoints), end_chunk = end / kChunkPoints;
    float sums[kRunWidth] = {};
    if (first_chunk < end_chunk) {
      double total[kRunWidth] = {};  // Any number of chunks keeps FP32's accuracy.
#pragma unroll 4
      for (int chunk = first_chunk; chunk < end_chunk; ++chunk)
        chunk_sums.load_whole<1>({chunk}, channel).for_each([&](int, int i, float sum) { total[i] += sum; });
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) sums[i] = static_cast<float>(total[i]);
      products.add(end_chunk * kChunkPoints, end, channel, sums);
    }
    products.add(first, first_chunk < end_chunk ? first_chunk * kChunkPoints : end, channel, sums);
    output.store(cell, channel, count, sums);
  });
}

namespace {

class BevPool final : public Operator {
 public:
  explicit BevPool(const Attributes& attributes)
      : out_rows_(attributes.integer("out_rows", 0, INT32_MAX)), is_sorted_(attributes.flag("is_sorted")) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[kBevDepth].require_rank(1);
    check_rows(in[kBevFeatures], in[kBevCount]);
    in[kBevCells].require_rank(1);
    in[kBevDepthIndex].require_shape(in[kBevCells].shape);
    in[kBevFeatureIndex].require_shape(in[kBevCells].shape);
    in[kBevLike].require_rank(1);
    const Shape output = {in[kBevLike] ? in[kBevLike].shape[0] : Dim(out_rows_), in[kBevFeatures].shape[1]};
    require(!output[0].known() || output[0].value() < (1 << 28), "the output has 2^28 rows or more");
    return {output};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    BevPoolBuffers(scratch, call, is_sorted_);
    return scratch.used() + staged_bytes(call.inputs[kBevFeatures]);
  }

  void launch(const Call& call) const override {
    dispatch_dtype(BevPoolTypes{}, call.outputs[0].type,
                   [&](auto element) { pool_points<decltype(element)>(call, is_sorted_); });
  }

 private:
  int out_rows_;
  bool is_sorted_;
};

}  // namespace

OperatorSpec bev_pool_spec() {
  return {"TrtconvBevPool",
          /*version=*/1,
          BevPoolTypes::all(),
          {{"depth", Role::kFeatures, false, /*channels_first=*/false},
           {"features", Role::kFeatures},
           {"depth_index", Role::kIndices},
           {"feature_index", Role::kIndices},
           {"cells", Role::kIndices},
           {"count", Role::kIndices, true},
           {"like", Role::kIndices, true}},
          {{"output", Role::kFeatures}},
          {{"out_rows", 0}, {"is_sorted", 0}},
          make_operator<BevPool>};
}

}  // namespace trtconv
