// The output sites that the input sites of a strided or transposed layer make.
#pragma once

#include "kernels/pixel_order.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

// From the attributes of a window, with `transposed` and the output's `spatial_shape`.
struct SiteWindow {
  explicit SiteWindow(const Attributes& attributes) : transposed(attributes.flag("transposed")) {
    const Window window(attributes);
    rank = window.rank();
    Shape output = {1, 1}, sizes = shape_attribute(attributes, "spatial_shape", rank);
    for (int axis = 0; axis < rank; ++axis) output.append(sizes[axis]);
    geometry = window.geometry(output, output, shape_attribute(attributes, "kernel_shape", rank));
    for (int axis = 0; axis < 3; ++axis)
      require(int64_t{geometry.kernel[axis] - 1} * geometry.dilation[axis] < (1 << 10), "the kernel reaches too far");
  }

  bool transposed;
  int rank;
  WindowGeometry geometry;
};

// An input row proposes the outputs whose windows may hold it, from the last backwards. Proposals are numbered by row.
// Transposed, it proposes one output for each tap.
struct Proposals {
  Proposals(const Sites& inputs, const WindowGeometry& g, bool bounded, bool transposed)
      : inputs(inputs), g(g), bounded(bounded), transposed(transposed) {
    int counts[3];
    for (int axis = 0; axis < 3; ++axis) {
      counts[axis] = static_cast<int>(
          std::min<int64_t>(int64_t{g.kernel[axis] - 1} * g.dilation[axis] / g.stride[axis] + 1, 1 << 10));
      if (transposed) counts[axis] = g.kernel[axis];
      strides[axis] = Divisor(g.stride[axis]), dilations[axis] = Divisor(g.dilation[axis]);
    }
    per_row = counts[0] * counts[1] * counts[2];
    order = RasterOrder(counts);
  }

  int64_t capacity() const { return int64_t{inputs.count.capacity} * per_row; }
  __device__ int count() const { return inputs.count() * per_row; }

  // By MinkowskiEngine's rule, which is not `bounded`, a site keeps the input's units.
  __device__ bool propose(int number, Site& site) const {
    const Pixel choice = order(number);  // Its "image" is the row.
    site = inputs(choice.image);
    bool real = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (transposed) {
        const uint32_t output =
            static_cast<uint32_t>(site.at[axis]) * g.stride[axis] - g.pad[axis] + choice.at[axis] * g.dilation[axis];
        real &= !bounded | (output < g.output[axis]);
        site.at[axis] = output;
        continue;
      }
      const uint32_t padded = static_cast<uint32_t>(site.at[axis]) + g.pad[axis];
      const uint32_t output = static_cast<uint32_t>(floor_divide(padded, strides[axis])) - choice.at[axis];
      const auto [tap, between] = dilations[axis].divide(padded - output * g.stride[axis]);
      real &= !bounded | ((between == 0) & (tap < g.kernel[axis]) & (output < g.output[axis]));
      site.at[axis] = bounded ? output : output * g.stride[axis];
    }
    return real;
  }
  __device__ Site operator()(int number) const {
    Site site;
    propose(number, site);
    return site;
  }

  Sites inputs;
  WindowGeometry g;
  bool bounded, transposed;
  int per_row;
  RasterOrder order;
  Divisor strides[3], dilations[3];
};

}  // namespace trtconv
