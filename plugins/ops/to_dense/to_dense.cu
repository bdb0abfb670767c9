// Rows to a dense tensor. Each cell gathers the lowest row at its site, so duplicates give the same result every time.
#include <numeric>

#include "core/rows.h"
#include "kernels/map_runs.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

using ToDenseTypes = FloatTypes;

// The grid's axes as the output orders them, with `layers` cells of one of them among its channels.
struct DenseLayout {
  int frames, sizes[3] = {1, 1, 1};
  int steps[3] = {};  // From one cell to the next among the owners, where a pixel's layers are neighbours.
  int frame_cells = 1, layers = 1;
  bool layers_run_fastest = false;
};

template <class T>
void scatter_rows(const Call& call, const DenseLayout& layout) {
  const Tensor& dense = call.outputs[0];
  const Sites sites(call.inputs[1], call.inputs[2]);
  auto* owners = static_cast<int*>(call.workspace);
  fill_ints(owners, int64_t{layout.frames} * layout.frame_cells, -1, call.stream);
  for_each_counted(sites.count.capacity, call.stream, sites.count, [=] __device__(int row) {
    const Site site = sites(row);
    bool inside = static_cast<uint32_t>(site.image) < layout.frames;
    uint32_t cell = static_cast<uint32_t>(site.image) * layout.frame_cells;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t at = site.at[axis];
      inside &= at < layout.sizes[axis], cell += at * layout.steps[axis];
    }
    if (inside) atomicMin(reinterpret_cast<uint32_t*>(owners) + cell, row);
  });
  const FeatureMap<T> input(call.inputs[0]), output(dense);
  const Divisor inner(layout.layers_run_fastest ? layout.layers : input.channels);
  for_each_run(dense, call.stream, [=] __device__(int pixel, int channel, int count) {
    float values[kRunWidth] = {};
    const int* own = owners + pixel * layout.layers;
    auto [slow, fast] = inner.divide(channel);
    if (!layout.layers_run_fastest && fast + count <= input.channels) {
      if (const int row = own[slow]; row >= 0) input.load(row, fast, count, values);
    } else {
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) {
        const int row = i < count ? own[layout.layers_run_fastest ? fast : slow] : -1;
        if (row >= 0)
          values[i] = float(input.data[int64_t{row} * input.channels + (layout.layers_run_fastest ? slow : fast)]);
        if (++fast == inner.value()) fast = 0, ++slow;
      }
    }
    output.store(pixel, channel, count, values);
  });
}

namespace {

class ToDense final : public Operator {
 public:
  explicit ToDense(const Attributes& attributes)
      : batch_(attributes.integer("batch_size", 0)),
        sizes_(attributes.integers("spatial_shape", 1)),
        permutation_(attributes.integers("permutation", 0, 4)) {
    if (permutation_.size() == 1) permutation_.clear();
    require(sizes_.size() == 2 || sizes_.size() == 3, "sites have two or three spatial axes");
    require(std::accumulate(sizes_.begin(), sizes_.end(), 1.0, std::multiplies()) <= INT32_MAX,
            "the grid has 2^31 cells or more");
    const Attributes::Ints axes = {0, 1, 2, 3, 4};
    require(
        permutation_.empty() ||
            (sizes_.size() == 3 &&
             std::is_permutation(axes.begin(), axes.end(), permutation_.begin(), permutation_.end()) &&
             permutation_[0] == 0 && (permutation_[1] == 1 || permutation_[2] == 1)),
        "'permutation' must order the five axes of a volume, with the batch first and the channels second or third");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_sites(in[1], in[2], static_cast<int>(sizes_.size()));
    in[0].require_shape({in[1].shape[0], in[0].shape[1]});
    Shape dense = {batch_, in[0].shape[1]};
    for (int size : sizes_) dense.append(size);
    require_countable_pixels(dense);
    if (permutation_.empty()) return {dense};
    const auto size = [&](int place) { return dense[permutation_[place]]; };
    return {{batch_, size(1) * size(2), size(3), size(4)}};
  }

  size_t workspace_bytes(const Call& call) const override { return sizeof(int) * batch_ * layout().frame_cells; }

  void launch(const Call& call) const override {
    dispatch_dtype(ToDenseTypes{}, call.inputs[0].type,
                   [&](auto element) { scatter_rows<decltype(element)>(call, layout()); });
  }

 private:
  DenseLayout layout() const {
    DenseLayout layout = {batch_};
    std::copy_backward(sizes_.begin(), sizes_.end(), std::end(layout.sizes));
    std::array<int, 3> fastest_first = {2, 1, 0};
    if (!permutation_.empty()) {
      const bool channels_first = permutation_[1] == 1;
      fastest_first = {permutation_[channels_first ? 2 : 1] - 2, permutation_[4] - 2, permutation_[3] - 2};
      layout.layers = layout.sizes[fastest_first[0]];
      layout.layers_run_fastest = channels_first && layout.layers > 1;
    }
    for (int axis : fastest_first) layout.steps[axis] = layout.frame_cells, layout.frame_cells *= layout.sizes[axis];
    return layout;
  }

  int batch_;
  Attributes::Ints sizes_, permutation_;
};

}  // namespace

OperatorSpec to_dense_spec() {
  return {"TrtconvToDense",
          /*version=*/2,  // 2 added `permutation`.
          ToDenseTypes::all(),
          {{"features", Role::kFeatures}, {"coordinates", Role::kIndices}, {"count", Role::kIndices, true}},
          {{"output", Role::kFeatures}},
          {{"batch_size", 1}, "spatial_shape", {"permutation", 0}},
          make_operator<ToDense>};
}

}  // namespace trtconv
