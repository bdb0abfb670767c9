// The three kinds of box. Each says whether it suppresses another, and gives upright bounds as x1, y1, x2, y2: boxes
// whose bounds do not touch suppress each other under no threshold. A box with a NaN suppresses none.
//
// Products that are not fused round as the reference's do, so that a tie with the threshold goes the same way.
#pragma once

#include "ops/nms/nms.h"

namespace trtconv::nms {

__device__ inline float4 bounds_around(float x, float y, float half_width, float half_height) {
  constexpr float kMargin = 1.0001f;
  half_width *= kMargin, half_height *= kMargin;
  return {__fsub_rd(x, half_width), __fsub_rd(y, half_height), __fadd_ru(x, half_width), __fadd_ru(y, half_height)};
}

struct Centre {
  static constexpr int kColumns = kCentre;

  __device__ static Centre from(const float* row) { return {row[0], row[1]}; }
  __device__ float4 bounds(float threshold) const {
    const float reach = sqrtf(threshold) / 2;
    return bounds_around(x, y, reach, reach);
  }
  __device__ bool suppresses(const Centre& other, float threshold) const {
    const float dx = other.x - x, dy = other.y - y;
    return __fmul_rn(dx, dx) + __fmul_rn(dy, dy) <= threshold;
  }

  float x, y;
};

struct Upright {
  static constexpr int kColumns = kUpright;

  __device__ static Upright from(const float* row) { return {row[0], row[1], row[2], row[3]}; }
  __device__ float4 bounds(float) const { return {x1, y1, x2, y2}; }
  __device__ float area() const { return __fmul_rn(x2 - x1, y2 - y1); }
  __device__ bool suppresses(const Upright& other, float threshold) const {
    const float width = fminf(x2, other.x2) - fmaxf(x1, other.x1), height = fminf(y2, other.y2) - fmaxf(y1, other.y1);
    const float shared = __fmul_rn(width, height);
    return width > 0 && height > 0 && shared / (area() + other.area() - shared) > threshold;
  }

  float x1, y1, x2, y2;
};

struct Rotated {
  static constexpr int kColumns = kRotated;
  static constexpr float kLeastArea = 1e-14f;
  static constexpr float kRounding = 4e-6f;  // Of a box's area. A smaller intersection cannot be told from none.

  __device__ static Rotated from(const float* row) {
    Rotated box = {row[0], row[1], fabsf(row[2]) / 2, fabsf(row[3]) / 2};
    sincosf(row[4], &box.sin, &box.cos);
    return box;
  }
  __device__ float4 bounds(float) const {
    return bounds_around(x, y, half_width * fabsf(cos) + half_height * fabsf(sin),
                         half_width * fabsf(sin) + half_height * fabsf(cos));
  }
  __device__ float area() const { return 4 * half_width * half_height; }
  __device__ bool suppresses(const Rotated& other, float threshold) const {
    const float smaller = fminf(area(), other.area()), shared = fminf(intersection(other), smaller);
    return smaller >= kLeastArea && shared > kRounding * area() &&
           shared > threshold * (area() + other.area() - shared);
  }

  // The other's outline is taken into this box's frame and clamped to this box. What it then encloses is the
  // intersection. This has no special cases, not even for equal boxes or edges on one line.
  __device__ float intersection(const Rotated& other) const {
    const float dx = other.x - x, dy = other.y - y;
    const float2 centre = {dx * cos + dy * sin, dy * cos - dx * sin};
    const float2 axis = {other.cos * cos + other.sin * sin, __fmul_rn(other.sin, cos) - __fmul_rn(other.cos, sin)};
    const float2 along = {2 * other.half_width * axis.x, 2 * other.half_width * axis.y};
    const float2 across = {-2 * other.half_height * axis.y, 2 * other.half_height * axis.x};
    const float2 a = {centre.x - (along.x + across.x) / 2, centre.y - (along.y + across.y) / 2};  // Anticlockwise.
    const float2 b = {a.x + along.x, a.y + along.y}, d = {a.x + across.x, a.y + across.y};
    const float c_y = b.y + across.y;
    return swept(a, along, b.y) + swept(b, across, c_y) - swept(d, along, c_y) - swept(a, across, d.y);
  }

  // The integral of x over y along an edge that is clamped to this box.
  __device__ float swept(float2 start, float2 edge, float end_y) const {
    const float low = clamped(start.y, half_height), high = clamped(end_y, half_height);
    const auto x_at = [&](float level) { return start.x + edge.x * __saturatef((level - start.y) * inverse(edge.y)); };
    const float left = fminf(x_at(low), x_at(high)), right = fmaxf(x_at(low), x_at(high));
    const float first = clamped(left, half_width), last = clamped(right, half_width);
    // The shares of the edge that lie before the box and after it.
    const float scale = inverse(right - left);
    const float below = __saturatef((first - left) * scale), above = __saturatef((right - last) * scale);
    return (first + last + (last - first) * (above - below)) * (high - low) / 2;
  }
  // Infinite for zero. `__saturatef` makes 0 of its product with zero.
  __device__ static float inverse(float value) { return __fdividef(1, value); }
  __device__ static float clamped(float value, float limit) { return fminf(fmaxf(value, -limit), limit); }

  float x, y, half_width, half_height, cos, sin;
};

}  // namespace trtconv::nms
