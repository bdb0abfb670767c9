// The neighbour map: for each tap and output row, the input row that it reads, or -1.
#include "core/rows.h"
#include "kernels/any_lane.cuh"
#include "kernels/cell_bitmap.cuh"
#include "kernels/four_axes.h"
#include "kernels/site_table.cuh"

namespace trtconv {

// Two waves, since the search's registers allow five blocks at once.
constexpr int kSearchBlocks = 10;

// Answers as a SiteTable does.
struct BitmapSearch {
  __device__ void find_three(const Site (&sites)[3], const bool (&wanted)[3], const Sites&, int (&rows)[3]) const {
#pragma unroll
    for (int i = 0; i < 3; ++i) rows[i] = wanted[i] ? bitmap.row_at(sites[i]) : -1;
  }

  CellBitmap bitmap;
};

// A thread takes one line of taps of one row.
template <bool kTransposed, class Table>
void find_neighbours(const Table& table, const Sites& inputs, const Sites& outputs, const WindowGeometry& g, int* map,
                     cudaStream_t stream) {
  // Rows go in groups of 32, so that a warp's writes are neighbours.
  const Divisor lines(g.kernel[0] * g.kernel[1]), plane_lines(g.kernel[1]);
  const Divisor depth(g.stride[0]), height(g.stride[1]), width(g.stride[2]);
  const int per_group = lines.value() * 32;
  for_each_counted(
      int64_t{ceil_div(outputs.count.capacity, 32)} * per_group, stream,
      [=] __device__ { return ceil_div(outputs.count(), 32) * per_group; },
      [=] __device__(uint32_t index) {
        const Divisor::Result line = lines.divide(index / 32), place = plane_lines.divide(line.remainder);
        const int row = line.quotient * 32 + index % 32;
        if (row >= outputs.count()) return;
        const Site output = outputs(row);
        const auto reach = [&](Site& site, int axis, int tap, const Divisor& stride) {
          const uint32_t at = output.at[axis], shift = tap * g.dilation[axis] - g.pad[axis];
          site.at[axis] = kTransposed ? floor_divide(at - shift, stride) : at * stride.value() + shift;
          return !kTransposed || static_cast<uint32_t>(site.at[axis]) * stride.value() == at - shift;
        };
        Site site = output;
        const bool line_is_real = reach(site, 0, place.quotient, depth) & reach(site, 1, place.remainder, height);
        int* entry = map + int64_t{line.remainder * g.kernel[2]} * outputs.count.capacity + row;
#pragma unroll 1
        for (int tap = 0; tap < g.kernel[2]; tap += 3) {
          Site sites[3] = {site, site, site};
          bool real[3];
#pragma unroll
          for (int i = 0; i < 3; ++i)
            real[i] = line_is_real & (tap + i < g.kernel[2]) & reach(sites[i], 2, tap + i, width);
          int rows[3];
          table.find_three(sites, real, inputs, rows);
#pragma unroll
          for (int i = 0; i < 3; ++i) {
            if (tap + i < g.kernel[2]) *entry = rows[i], entry += outputs.count.capacity;
          }
        }
      },
      kSearchBlocks);
}

// A thread takes all lines of one row, and a warp the rows that share a mask.
void find_lines(const CellBitmap& bitmap, const Sites& outputs, const WindowGeometry& g, uint32_t* map,
                cudaStream_t stream) {
  static_assert(kMaskRows == 32);
  constexpr int kMostLines = kMostSortedTaps / sparse::kLineTaps;
  const int lines = g.kernel[0] * g.kernel[1], capacity = outputs.count.capacity;
  for_each_counted(
      int64_t{ceil_div(capacity, 32)} * 32, stream, [=] __device__ { return ceil_div(outputs.count(), 32) * 32; },
      [=] __device__(int place) {
        const int row = min(place, outputs.count() - 1);
        const Site output = outputs(row);
        const auto reach = [&](int axis, int tap) -> int {
          return static_cast<uint32_t>(output.at[axis]) * g.stride[axis] + tap * g.dilation[axis] - g.pad[axis];
        };
        uint32_t words[kMostLines], mask = 0;
#pragma unroll
        for (int line = 0, z = 0, y = 0; line < kMostLines; ++line) {
          words[line] = bitmap.line_at({line < lines ? output.image : -1, {reach(0, z), reach(1, y), reach(2, 0)}});
          mask |= words[line] % (1 << sparse::kLineTaps) << sparse::kLineTaps * line;
          if (++y == g.kernel[1]) y = 0, ++z;
        }
        mask = any_lane(mask);
        if (place != row) return;
#pragma unroll
        for (int line = 0; line < kMostLines; ++line) {
          if (line < lines) map[int64_t{line} * capacity + row] = words[line];
        }
        map[int64_t{lines} * capacity + row] = mask;
      },
      kOneWave);
}

SiteTable make_table(const Call& call, const Sites& inputs) {
  Scratch scratch(call);
  const SiteTable table(scratch, inputs.count, 1);
  for_each_counted(
      table.capacity(), call.stream, [=] __device__ { return table.size(); },
      [=] __device__(int slot) { table.clear(slot); }, kOneWave);
  for_each_counted(
      inputs.count.capacity, call.stream, inputs.count,
      [=] __device__(int row) { table.insert(inputs(row), row, inputs); }, kOneWave);
  return table;
}

namespace {

enum Input { kInputs, kOutputs, kInputCount, kOutputCount, kCells };

class SparseMap final : public Operator {
 public:
  explicit SparseMap(const Attributes& attributes)
      : transposed_(attributes.flag("transposed")), lines_(attributes.flag("lines")) {
    const Window window(attributes);
    const Shape kernel = shape_attribute(attributes, "kernel_shape", rank_ = window.rank()), unused = {1, 1, 1, 1, 1};
    require(kernel.volume().value() <= (1 << 16), "the kernel has too many taps");
    g_ = window.geometry(unused, unused, kernel);
    if (attributes.integer("batch_size", 0)) grid_ = CellGrid(attributes, rank_);
    require(!lines_ || (g_.kernel[2] == sparse::kLineTaps && g_.dilation[2] == 1 && !transposed_ &&
                        g_.taps() <= kMostSortedTaps),
            "this window has no map of lines");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_sites(in[kInputs], in[kInputCount], rank_);
    check_sites(in[kOutputs], in[kOutputCount], rank_);
    require(in[kCells] ? grid_.words > 0 : !lines_, "a map of lines needs cells, and those need their grid");
    in[kCells].require_shape({grid_.words, 2});
    return {{lines_ ? g_.taps() / sparse::kLineTaps + 1 : g_.taps(), in[kOutputs].shape[0]}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    if (!call.inputs[kCells]) SiteTable(scratch, {{}, call.inputs[kInputs].size(0)}, 1);
    return scratch.used();
  }

  void launch(const Call& call) const override { launch_group({{this, call}}); }

  // Maps from the same sites share their table.
  int group_branches() const override { return 1; }
  void launch_group(const Members& members) const override {
    std::optional<std::pair<Sites, SiteTable>> held;
    for (const auto& [op, call] : members) {
      const Tensors& in = call.inputs;
      const Sites inputs(in[kInputs], in[kInputCount]), outputs(in[kOutputs], in[kOutputCount]);
      const auto& map = static_cast<const SparseMap&>(*op);
      const CellBitmap bitmap = {map.grid_, in[kCells].as<CellWord>()};
      if (map.lines_) {
        find_lines(bitmap, outputs, map.g_, call.outputs[0].as<uint32_t>(), call.stream);
      } else if (in[kCells]) {
        map.search(BitmapSearch{bitmap}, inputs, outputs, call);
      } else {
        if (!held || !held->first.is_same(inputs)) held.emplace(inputs, make_table(call, inputs));
        map.search(held->second, inputs, outputs, call);
      }
    }
  }

 private:
  template <class Table>
  void search(const Table& table, const Sites& inputs, const Sites& outputs, const Call& call) const {
    (transposed_ ? find_neighbours<true, Table>
                 : find_neighbours<false, Table>)(table, inputs, outputs, g_, call.outputs[0].as<int>(), call.stream);
  }

  bool transposed_, lines_;
  int rank_;
  WindowGeometry g_;
  CellGrid grid_;  // Of the inputs.
};

}  // namespace

OperatorSpec sparse_map_spec() {
  return {"TrtconvSparseMap",
          /*version=*/2,  // 2 added `cells` with their grid, and `lines`.
          /*types=*/{},
          {{"inputs", Role::kIndices},
           {"outputs", Role::kIndices},
           {"input_count", Role::kIndices, true},
           {"output_count", Role::kIndices, true},
           {"cells", Role::kIndices, true}},
          {{"map", Role::kIndices}},
          {"kernel_shape",
           "strides",
           "pads",
           "dilations",
           {"transposed", 0},
           {"spatial_shape", 0},
           {"batch_size", 0},
           {"lines", 0}},
          [](const Attributes& attributes) { return map_of_any_rank(attributes, make_operator<SparseMap>); }};
}

}  // namespace trtconv
