// Points to voxels with mean features. A stable sort by cell fixes the order of the rows and of each sum.
#include "kernels/voxel_grid.cuh"

namespace trtconv {

void launch_voxelize(const Call& call, const VoxelGrid& grid, int max_points) {
  const Tensor& cloud = call.inputs[0];
  const int64_t total = cloud.size(0) * cloud.size(1);
  Scratch scratch(call);
  GroupBuffers buffers(scratch, total);
  const uint32_t outside = sort_by_cell(call, grid, buffers.sorter);
  const float* points = cloud.as<float>();
  const Divisor width(cloud.size(2));
  const uint32_t* keys = buffers.sorter.keys;
  const int* order = buffers.sorter.values;
  const Sites sites(call.outputs[1], call.outputs[2]);
  const RasterOrder raster(grid.cells);
  int *starts = buffers.starts, *count = call.outputs[2].as<int>(), *overflow = call.outputs[3].as<int>();
  compact(
      total, buffers.counts, call.stream,
      [=] __device__(int i) -> int { return keys[i] != outside && (i == 0 || keys[i] != keys[i - 1]); },
      [=] __device__(int i, int first, int row) {
        if (!first || row >= sites.count.capacity) return;
        const Pixel cell = raster(keys[i]);
        sites.store(row, {cell.image, {cell.at[0], cell.at[1], cell.at[2]}});
        starts[row] = i;
      },
      [=] __device__(int rows) {
        *count = min(rows, sites.count.capacity), *overflow = rows > sites.count.capacity ? rows : 0;
      });

  float* means = call.outputs[0].as<float>();
  for_each_counted(
      call.outputs[0].volume(), call.stream, [=] __device__ { return sites.count() * width.value(); },
      [=] __device__(int index) {
        const Divisor::Result place = width.divide(index);
        const int first = starts[place.quotient];
        double sum = 0;
        int taken = 0;
        for (; taken < max_points && first + taken < total && keys[first + taken] == keys[first]; ++taken) {
          sum += points[int64_t{order[first + taken]} * width.value() + place.remainder];
        }
        means[index] = static_cast<float>(sum) / taken;
      });
}

namespace {

class Voxelize final : public Operator {
 public:
  explicit Voxelize(const Attributes& attributes)
      : grid_(attributes),
        capacity_(attributes.integer("capacity", 0, 1 << 27)),
        max_points_(attributes.integer("max_points", 0)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_points(in[0], in[1]);
    const Shape& points = in[0].shape;
    const Dim rows = capacity_ ? Dim(capacity_) : points[0] * points[1];
    return {{rows, points[2]}, {rows, 4}, {1}, {1}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    GroupBuffers(scratch, call.inputs[0].size(0) * call.inputs[0].size(1));
    return scratch.used();
  }

  void launch(const Call& call) const override { launch_voxelize(call, grid_, max_points_ ? max_points_ : INT32_MAX); }

 private:
  VoxelGrid grid_;
  int capacity_, max_points_;
};

}  // namespace

OperatorSpec voxelize_spec() {
  return {"TrtconvVoxelize",
          /*version=*/1,
          /*types=*/{},
          {{"points", Role::kFloats}, {"lengths", Role::kIndices, true}},
          {{"features", Role::kFloats},
           {"coordinates", Role::kIndices},
           {"count", Role::kIndices},
           {"overflow", Role::kIndices}},
          {"spatial_shape", "corner", "voxel_size", {"max_points", 0}, {"capacity", 0}},
          make_operator<Voxelize>};
}

}  // namespace trtconv
