// The neighbour map: for each tap and output row, the input row that it reads, or -1.
#include "core/rows.h"
#include "kernels/pixel_order.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

constexpr int kTableSlack = 2;

// A thread takes one line of taps of one row, whose slots are neighbours.
void find_neighbours(const Call& call, const Sites& inputs, const Sites& outputs, const WindowGeometry& g,
                     bool transposed) {
  Scratch scratch(call);
  const SiteTable table(scratch, inputs.count, 1, kTableSlack);
  table.clear(call.stream);
  for_each_counted(inputs.count.capacity, call.stream, inputs.count,
                   [=] __device__(int row) { table.insert(inputs(row), row, inputs); });

  // Rows go in groups of 32, so that a warp's writes are neighbours.
  const RasterOrder order({g.kernel[0], g.kernel[1], 32});
  const int per_group = g.kernel[0] * g.kernel[1] * 32;
  const Divisor strides[3] = {Divisor(g.stride[0]), Divisor(g.stride[1]), Divisor(g.stride[2])};
  const auto depth = strides[0], height = strides[1], width = strides[2];
  int* map = call.outputs[0].as<int>();
  for_each_counted(
      int64_t{ceil_div(outputs.count.capacity, 32)} * per_group, call.stream,
      [=] __device__ { return ceil_div(outputs.count(), 32) * per_group; },
      [=] __device__(int index) {
        const Pixel item = order(index);
        const int row = item.image * 32 + item.at[2];
        if (row >= outputs.count()) return;
        const Site output = outputs(row);
        Site site = output;
        const auto reach = [&](int axis, int tap, const Divisor& stride) {
          const uint32_t at = output.at[axis], shift = tap * g.dilation[axis] - g.pad[axis];
          site.at[axis] = transposed ? floor_divide(at - shift, stride) : at * stride.value() + shift;
          return !transposed || static_cast<uint32_t>(site.at[axis]) * stride.value() == at - shift;
        };
        const bool line_is_real = reach(0, item.at[0], depth) & reach(1, item.at[1], height);
        const uint32_t last = table.mask();
        int* entry = map + int64_t{item.at[0] * g.kernel[1] + item.at[1]} * g.kernel[2] * outputs.count.capacity + row;
        for (int tap = 0; tap < g.kernel[2]; ++tap, entry += outputs.count.capacity) {
          *entry = line_is_real && reach(2, tap, width) ? table.find(site, last, inputs) : -1;
        }
      });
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
    SiteTable(scratch, {{}, call.inputs[kInputs].size(0)}, 1, kTableSlack);
    return scratch.used();
  }

  void launch(const Call& call) const override {
    const Tensors& in = call.inputs;
    find_neighbours(call, {in[kInputs], in[kInputCount]}, {in[kOutputs], in[kOutputCount]}, g_, transposed_);
  }

 private:
  bool transposed_;
  int rank_;
  WindowGeometry g_;
};

}  // namespace

OperatorSpec sparse_map_spec() {
  return {"TrtconvSparseMap",
          {{"inputs", Role::kIndices},
           {"outputs", Role::kIndices},
           {"input_count", Role::kIndices, true},
           {"output_count", Role::kIndices, true}},
          {{"map", Role::kIndices}},
          {"kernel_shape", "strides", "pads", "dilations", "transposed"},
          make_operator<SparseMap>};
}

}  // namespace trtconv
