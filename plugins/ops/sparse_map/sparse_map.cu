// The neighbour map: for each tap and output row, the input row that it reads, or -1.
#include "core/rows.h"
#include "kernels/pixel_order.cuh"
#include "kernels/site_table.cuh"

namespace trtconv {

// Two waves, since the search's registers allow five blocks at once.
constexpr int kSearchBlocks = 10;

// A thread takes one line of taps of one row.
template <bool kTransposed>
void find_neighbours(const SiteTable& table, const Sites& inputs, const Sites& outputs, const WindowGeometry& g,
                     int* map, cudaStream_t stream) {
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

enum Input { kInputs, kOutputs, kInputCount, kOutputCount };

class SparseMap final : public Operator {
 public:
  explicit SparseMap(const Attributes& attributes) : transposed_(attributes.flag("transposed")) {
    const Window window(attributes);
    const Shape kernel = shape_attribute(attributes, "kernel_shape", rank_ = window.rank()), unused = {1, 1, 1, 1, 1};
    require(kernel.volume().value() <= (1 << 16), "the kernel has too many taps");
    g_ = window.geometry(unused, unused, kernel);
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_sites(in[kInputs], in[kInputCount], rank_);
    check_sites(in[kOutputs], in[kOutputCount], rank_);
    return {{g_.taps(), in[kOutputs].shape[0]}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    SiteTable(scratch, {{}, call.inputs[kInputs].size(0)}, 1);
    return scratch.used();
  }

  void launch(const Call& call) const override { launch_group({{this, call}}); }

  // Maps from the same sites share their table.
  int group_branches() const override { return 1; }
  void launch_group(const Members& members) const override {
    std::optional<std::pair<Sites, SiteTable>> held;
    for (const auto& [op, call] : members) {
      const Tensors& in = call.inputs;
      const Sites inputs(in[kInputs], in[kInputCount]);
      if (!held || !held->first.is_same(inputs)) held.emplace(inputs, make_table(call, inputs));
      const auto& map = static_cast<const SparseMap&>(*op);
      (map.transposed_ ? find_neighbours<true> : find_neighbours<false>)(held->second, inputs,
                                                                         {in[kOutputs], in[kOutputCount]}, map.g_,
                                                                         call.outputs[0].as<int>(), call.stream);
    }
  }

 private:
  bool transposed_;
  int rank_;
  WindowGeometry g_;
};

}  // namespace

OperatorSpec sparse_map_spec() {
  return {"TrtconvSparseMap",
          /*version=*/1,
          /*types=*/{},
          {{"inputs", Role::kIndices},
           {"outputs", Role::kIndices},
           {"input_count", Role::kIndices, true},
           {"output_count", Role::kIndices, true}},
          {{"map", Role::kIndices}},
          {"kernel_shape", "strides", "pads", "dilations", {"transposed", 0}},
          make_operator<SparseMap>};
}

}  // namespace trtconv
