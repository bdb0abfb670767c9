// Points to voxels that keep their first points, and the voxel of each point.
#include "kernels/voxel_grid.cuh"

namespace trtconv {

struct HardVoxelBuffers : GroupBuffers {
  HardVoxelBuffers(Scratch& scratch, int64_t points)
      : GroupBuffers(scratch, points),
        heads(scratch.take<int>(points)),
        ranks(scratch.take<int>(points)),
        rows(scratch.take<int>(points)) {}

  int* heads;  // In the order of the rows, the place of each voxel's first point in the sorted list, or -1.
  int* ranks;  // How many heads come before.
  int* rows;   // By a head's place, its row or -1.
};

// With `keep`, the voxels are in the order of their first points, and each cloud has at most so many.
void group_points(const Call& call, const VoxelGrid& grid, int keep) {
  const Tensor& cloud = call.inputs[0];
  const int64_t total = cloud.size(0) * cloud.size(1);
  Scratch scratch(call);
  HardVoxelBuffers buffers(scratch, total);
  const uint32_t outside = sort_by_cell(call, grid, buffers.sorter);
  const uint32_t* keys = buffers.sorter.keys;
  const int* order = buffers.sorter.values;
  int *heads = buffers.heads, *ranks = buffers.ranks, *rows = buffers.rows, *starts = buffers.starts;

  for_each(total, call.stream, [=] __device__(int i) {
    heads[keep ? order[i] : i] = keys[i] != outside && (i == 0 || keys[i] != keys[i - 1]) ? i : -1;
  });
  if (keep) {
    compact(
        total, buffers.counts, call.stream, [=] __device__(int point) -> int { return heads[point] >= 0; },
        [=] __device__(int point, int, int before) { ranks[point] = before; }, [] __device__(int) {});
  }
  const Sites sites(call.outputs[1], call.outputs[4]);
  const RasterOrder raster(grid.cells);
  const Divisor length(cloud.size(1));
  int *count = call.outputs[4].as<int>(), *overflow = call.outputs[5].as<int>();
  compact(
      total, buffers.counts, call.stream,
      [=] __device__(int i) -> int {
        return heads[i] >= 0 && (!keep || ranks[i] - ranks[i - length.divide(i).remainder] < keep);
      },
      [=] __device__(int i, int kept, int row) {
        if (heads[i] < 0) return;
        const bool fits = kept && row < sites.count.capacity;
        rows[heads[i]] = fits ? row : -1;
        if (!fits) return;
        const Pixel cell = raster(keys[heads[i]]);
        sites.store(row, {cell.image, {cell.at[0], cell.at[1], cell.at[2]}});
        starts[row] = heads[i];
      },
      [=] __device__(int found) {
        *count = min(found, sites.count.capacity), *overflow = found > sites.count.capacity ? found : 0;
      });
  for_each(total, call.stream, [=, voxel_of = call.outputs[3].as<int>()] __device__(int i) {
    voxel_of[order[i]] = keys[i] == outside ? -1 : rows[lower_bound(keys, 0, i, keys[i])];
  });

  const float* points = cloud.as<float>();
  float* voxels = call.outputs[0].as<float>();
  int* sizes = call.outputs[2].as<int>();
  const Divisor slots(call.outputs[0].size(1));
  const int64_t width = cloud.size(2);
  for_each_counted(
      int64_t{sites.count.capacity} * slots.value(), call.stream,
      [=] __device__ { return sites.count() * slots.value(); },
      [=] __device__(int index) {
        const Divisor::Result place = slots.divide(index);
        const int first = starts[place.quotient], slot = place.remainder;
        const auto holds = [&](int64_t i) { return first + i < total && keys[first + i] == keys[first]; };
        const bool real = holds(slot);
        for (int64_t i = 0; i < width; ++i)
          voxels[index * width + i] = real ? points[order[first + slot] * width + i] : 0;
        if (real && (slot + 1 == slots.value() || !holds(slot + 1))) sizes[place.quotient] = slot + 1;
      });
}

namespace {

class HardVoxelize final : public Operator {
 public:
  explicit HardVoxelize(const Attributes& attributes)
      : grid_(attributes),
        slots_(attributes.integer("max_points", 1, 1 << 20)),
        capacity_(attributes.integer("capacity", 0, 1 << 27)),
        keep_(attributes.integer("keep_voxels", 0, 1 << 27)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_points(in[0], in[1]);
    const Shape& points = in[0].shape;
    const Dim rows = capacity_ ? Dim(capacity_) : points[0] * (keep_ ? Dim(keep_) : points[1]);
    return {{rows, slots_, points[2]}, {rows, 4}, {rows}, {points[0], points[1]}, {1}, {1}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    HardVoxelBuffers(scratch, call.inputs[0].size(0) * call.inputs[0].size(1));
    return scratch.used();
  }

  void launch(const Call& call) const override { group_points(call, grid_, keep_); }

 private:
  VoxelGrid grid_;
  int slots_, capacity_, keep_;
};

}  // namespace

OperatorSpec hard_voxelize_spec() {
  return {"TrtconvHardVoxelize",
          /*version=*/1,
          /*types=*/{},
          {{"points", Role::kFloats}, {"lengths", Role::kIndices, true}},
          {{"voxels", Role::kFloats},
           {"coordinates", Role::kIndices},
           {"sizes", Role::kIndices},
           {"voxel_of_point", Role::kIndices},
           {"count", Role::kIndices},
           {"overflow", Role::kIndices}},
          {"spatial_shape", "corner", "voxel_size", {"max_points", 1}, {"capacity", 0}, {"keep_voxels", 0}},
          make_operator<HardVoxelize>};
}

}  // namespace trtconv
