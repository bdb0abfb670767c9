// Sorts points by their cells. The sort is stable, so each voxel has its points in their own order.
#pragma once

#include <cmath>

#include "core/rows.h"
#include "kernels/groups.cuh"
#include "kernels/pixel_order.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

struct VoxelGrid {
  explicit VoxelGrid(const Attributes& attributes) {
    const Shape shape = shape_attribute(attributes, "spatial_shape", 3);
    const Attributes::Floats &least = attributes.reals("corner"), &sizes = attributes.reals("voxel_size");
    require(least.size() == 3 && sizes.size() == 3, "'corner' and 'voxel_size' must hold three numbers");
    for (int axis = 0; axis < 3; ++axis) {
      require(std::isfinite(least[axis]) && sizes[axis] > 0,
              "the grid must have a finite corner and a positive voxel size");
      cells[axis] = static_cast<int>(shape[axis].value()), corner[axis] = least[axis], size[axis] = sizes[axis];
    }
  }

  int cells[3];              // Depth, height, width.
  float corner[3], size[3];  // Of x, y and z, as the points have them.
};

inline void check_points(const Tensor& points, const Tensor& lengths) {
  require(points.shape.rank() == 3 && points.shape[2].value() >= 3, "points has shape ", points.shape,
          ", but must be [clouds, points, 3 or more]");
  lengths.require_shape({points.shape[0]});
}

// Of a call whose inputs are the points and their lengths. Gives the key of the points that are in no voxel.
inline uint32_t sort_by_cell(const Call& call, const VoxelGrid& grid, PairSorter& sorter) {
  const Tensor& cloud = call.inputs[0];
  const int64_t cells = (Dim(cloud.size(0)) * grid.cells[0] * grid.cells[1] * grid.cells[2]).value();
  require(cells <= INT32_MAX, "the batch's grids have 2^31 cells or more. Split the batch");
  const float* points = cloud.as<float>();
  const int* lengths = call.inputs[1].as<int>();
  const Divisor length(cloud.size(1));
  const int64_t width = cloud.size(2);
  const auto outside = static_cast<uint32_t>(cells);
  for_each(cloud.size(0) * cloud.size(1), call.stream,
           [=, keys = sorter.keys, order = sorter.values] __device__(int point) {
             const Divisor::Result place = length.divide(point);
             bool inside = !lengths || place.remainder < lengths[place.quotient];
             uint32_t cell = place.quotient;
#pragma unroll
             for (int axis = 0; axis < 3; ++axis) {
               const float at =
                   floorf(__fdiv_rn(points[point * width + 2 - axis] - grid.corner[2 - axis], grid.size[2 - axis]));
               inside &= at >= 0.f && at < grid.cells[axis];
               cell = cell * grid.cells[axis] + static_cast<int>(at);
             }
             keys[point] = inside ? cell : outside;
             order[point] = point;
           });
  sorter.sort(outside, call.stream);
  return outside;
}

}  // namespace trtconv
