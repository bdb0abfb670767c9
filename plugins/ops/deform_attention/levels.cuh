// The levels' geometry. It is data on the device, so each block reads and checks it for itself.
#pragma once

#include "kernels/integer.cuh"
#include "ops/deform_attention/deform_attention.h"

namespace trtconv {

struct Level {
  // A level that does not fit the value has no height.
  __device__ Level(const int* shapes, const int* starts, int index, int tokens)
      : height(shapes[2 * index]), width(shapes[2 * index + 1]), start(starts[index]) {
    const bool fits = min(height, width) > 0 && max(height, width) <= (1 << 24) && start >= 0 &&
                      start + int64_t{height} * width <= tokens;
    if (!fits) height = width = start = 0;
  }
  Level() = default;

  __device__ int end() const { return start + height * width; }

  // Numbers the tokens column by column within strips of rows, so that a run of them is compact in 2D.
  __device__ int token_in_strips(int index, int strip_height) const {
    const int place = index - start, top = place / width / strip_height * strip_height;
    const int rows = min(strip_height, height - top), in_strip = place - top * width;
    return start + (top + in_strip % rows) * width + in_strip / rows;
  }

  int height, width, start;
};

// What all queries and heads share of one sampling point.
struct alignas(16) PointGeometry {
  // Its level's size. That is NaN for a level that does not fit, which gives every corner a weight of zero.
  float width, height;
  int start;
  int16_t level_points;
  uint16_t next_reference;  // Where the lane's next point has its pair of numbers among a query's reference points.
};

// The two neighbouring cells on one axis that a position reads. They lie inside, even where it does not.
struct AxisSample {
  // The position is `base * size + shift - 0.5`. Its fraction is taken without rounding the product.
  __device__ AxisSample(float base, float shift, float size) {
    const float first = fmaxf(fminf(floorf(fmaf(base, size, shift - 0.5f)), size - 2.f), 0.f);
    const float fraction = fmaf(base, size, -first) + (shift - 0.5f);
    cell = static_cast<int>(first);
    weight[0] = __saturatef(1.f - fabsf(fraction));
    weight[1] = size > 1.f ? __saturatef(1.f - fabsf(fraction - 1.f)) : 0.f;
  }

  int cell;
  float weight[2];
};

}  // namespace trtconv
