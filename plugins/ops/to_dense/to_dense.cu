// Rows to a dense tensor. Each cell gathers the lowest row at its site, so duplicates give the same result every time.
#include "core/rows.h"
#include "kernels/map_runs.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

using ToDenseTypes = FloatTypes;

template <class T>
void scatter_rows(const Call& call) {
  const Tensor& dense = call.outputs[0];
  const Sites sites(call.inputs[1], call.inputs[2]);
  const int rank = dense.shape.rank();
  const uint32_t images = dense.size(0), depth = sites.flat ? 1 : dense.size(2), height = dense.size(rank - 2),
                 width = dense.size(rank - 1);
  auto* owners = static_cast<uint32_t*>(call.workspace);
  fill_ints(static_cast<int*>(call.workspace), images * dense.volume(2), -1, call.stream);
  for_each_counted(sites.count.capacity, call.stream, sites.count, [=] __device__(int row) {
    const Site site = sites(row);
    const uint32_t image = site.image, z = site.at[0], y = site.at[1], x = site.at[2];
    if (image < images && z < depth && y < height && x < width)
      atomicMin(owners + ((image * depth + z) * height + y) * width + x, row);
  });
  const FeatureMap<T> input(call.inputs[0]), output(dense);
  for_each_run(dense, call.stream, [=] __device__(int pixel, int channel, int count) {
    float values[kRunWidth] = {};
    if (const int row = owners[pixel]; row >= 0) input.load(row, channel, count, values);
    output.store(pixel, channel, count, values);
  });
}

namespace {

class ToDense final : public Operator {
 public:
  explicit ToDense(const Attributes& attributes)
      : batch_(attributes.integer("batch_size", 0)), sizes_(attributes.integers("spatial_shape", 1)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_sites(in[1], in[2], static_cast<int>(sizes_.size()));
    in[0].require_shape({in[1].shape[0], in[0].shape[1]});
    Shape dense = {batch_, in[0].shape[1]};
    for (int size : sizes_) dense.append(size);
    require_countable_pixels(dense);
    return {dense};
  }

  size_t workspace_bytes(const Call& call) const override { return batch_ * call.outputs[0].volume(2) * sizeof(int); }

  void launch(const Call& call) const override {
    dispatch_dtype(ToDenseTypes{}, call.inputs[0].type, [&](auto element) { scatter_rows<decltype(element)>(call); });
  }

 private:
  int batch_;
  Attributes::Ints sizes_;
};

}  // namespace

OperatorSpec to_dense_spec() {
  return {"TrtconvToDense",
          /*version=*/1,
          ToDenseTypes::all(),
          {{"features", Role::kFeatures}, {"coordinates", Role::kIndices}, {"count", Role::kIndices, true}},
          {{"output", Role::kFeatures}},
          {{"batch_size", 1}, "spatial_shape"},
          make_operator<ToDense>};
}

}  // namespace trtconv
