// Points to voxels with mean features. A stable sort by cell fixes the order of the rows and of each sum.
#include <cmath>

#include "core/rows.h"
#include "kernels/compaction.cuh"
#include "kernels/pixel_order.cuh"
#include "kernels/sites.cuh"
#include "kernels/sorting.h"

namespace trtconv {

struct VoxelGrid {
  int cells[3];              // Depth, height, width.
  float corner[3], size[3];  // Of x, y and z, as the points have them.
  int max_points;
};

struct VoxelBuffers {
  VoxelBuffers(Scratch& scratch, int64_t points)
      : sorter(scratch, points),
        starts(scratch.take<int>(points)),
        counts(scratch.take<int>(compaction_counts(points))) {}

  PairSorter sorter;
  int *starts, *counts;
};

void launch_voxelize(const Call& call, const VoxelGrid& grid) {
  const Tensor& cloud = call.inputs[0];
  const int64_t total = cloud.size(0) * cloud.size(1),
                cells = (Dim(cloud.size(0)) * grid.cells[0] * grid.cells[1] * grid.cells[2]).value();
  require(cells <= INT32_MAX, "the batch's grids have 2^31 cells or more. Split the batch");
  Scratch scratch(call);
  VoxelBuffers buffers(scratch, total);
  const float* points = cloud.as<float>();
  const int* lengths = call.inputs[1].as<int>();
  const Divisor length(cloud.size(1)), width(cloud.size(2));
  const auto outside = static_cast<uint32_t>(cells);

  for_each(total, call.stream, [=, keys = buffers.sorter.keys, order = buffers.sorter.values] __device__(int point) {
    const Divisor::Result place = length.divide(point);
    bool inside = !lengths || place.remainder < lengths[place.quotient];
    uint32_t cell = place.quotient;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const float at = floorf(
          __fdiv_rn(points[int64_t{point} * width.value() + 2 - axis] - grid.corner[2 - axis], grid.size[2 - axis]));
      inside &= at >= 0.f && at < grid.cells[axis];
      cell = cell * grid.cells[axis] + static_cast<int>(at);
    }
    keys[point] = inside ? cell : outside;
    order[point] = point;
  });
  buffers.sorter.sort(outside, call.stream);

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
        for (; taken < grid.max_points && first + taken < total && keys[first + taken] == keys[first]; ++taken) {
          sum += points[int64_t{order[first + taken]} * width.value() + place.remainder];
        }
        means[index] = static_cast<float>(sum) / taken;
      });
}

namespace {

class Voxelize final : public Operator {
 public:
  explicit Voxelize(const Attributes& attributes) : capacity_(attributes.integer("capacity", 0, 1 << 27)) {
    const Shape cells = shape_attribute(attributes, "spatial_shape", 3);
    const Attributes::Floats &corner = attributes.reals("corner"), &size = attributes.reals("voxel_size");
    require(corner.size() == 3 && size.size() == 3, "'corner' and 'voxel_size' must hold three numbers");
    for (int axis = 0; axis < 3; ++axis) {
      require(std::isfinite(corner[axis]) && size[axis] > 0,
              "the grid must have a finite corner and a positive voxel size");
      grid_.cells[axis] = static_cast<int>(cells[axis].value()), grid_.corner[axis] = corner[axis],
      grid_.size[axis] = size[axis];
    }
    const int most = attributes.integer("max_points", 0);
    grid_.max_points = most ? most : INT32_MAX;
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Shape& points = in[0].shape;
    require(points.rank() == 3 && points[2].value() >= 3, "points has shape ", points,
            ", but must be [clouds, points, 3 or more]");
    in[1].require_shape({points[0]});
    const Dim rows = capacity_ ? Dim(capacity_) : points[0] * points[1];
    return {{rows, points[2]}, {rows, 4}, {1}, {1}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    VoxelBuffers(scratch, call.inputs[0].size(0) * call.inputs[0].size(1));
    return scratch.used();
  }

  void launch(const Call& call) const override { launch_voxelize(call, grid_); }

 private:
  int capacity_;
  VoxelGrid grid_;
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
