#pragma once

#include "core/window.h"
#include "kernels/integer.cuh"

namespace trtconv {

struct Pixel {
  int index;  // Through the whole batch, in memory order.
  int image;
  int at[3];  // Depth, height, width.
};

// Numbers the output pixels down strips 16 wide. A tile of consecutive rows is then compact in 2D, so what its taps
// read stays in L1, and no row is wasted at the edges of a map.
class StripOrder {
 public:
  static constexpr int kWidth = 16;

  StripOrder() = default;
  explicit StripOrder(const WindowGeometry& window)
      : width_(window.output[2]),
        height_(window.output[1]),
        image_(int64_t{window.output[0]} * window.output[1] * width_),
        strip_(int64_t{window.output[0]} * window.output[1] * (width_ < kWidth ? width_ : kWidth)),
        last_width_(width_ % kWidth) {}

  __device__ Pixel operator()(int row) const {
    const auto [image, in_image] = image_.divide(row);
    const auto [strip, in_strip] = strip_.divide(in_image);
    const bool whole = (strip + 1) * kWidth <= width_;
    const auto [line, column] =
        whole ? Divisor::Result{in_strip / kWidth, in_strip % kWidth} : last_width_.divide(in_strip);
    const auto [z, y] = height_.divide(line);
    const int x = strip * kWidth + column;
    return {image * image_.value() + line * width_ + x, image, {z, y, x}};
  }

 private:
  int width_ = 0;
  Divisor height_, image_, strip_, last_width_;
};

// Numbers pixels in memory order.
class RasterOrder {
 public:
  RasterOrder() = default;
  explicit RasterOrder(const int (&sizes)[3]) : depth_(sizes[0]), height_(sizes[1]), width_(sizes[2]) {}

  __device__ Pixel operator()(int index) const {
    const auto [line, x] = width_.divide(index);
    const auto [plane, y] = height_.divide(line);
    const auto [image, z] = depth_.divide(plane);
    return {index, image, {z, y, x}};
  }

 private:
  Divisor depth_, height_, width_;
};

// Turns a tap's number into its place in the kernel, in row-major order.
class TapOrder {
 public:
  struct Tap {
    int at[3];
  };

  TapOrder() = default;
  explicit TapOrder(const int (&kernel)[3]) : height_(kernel[1]), width_(kernel[2]) {}

  __device__ Tap operator()(int tap) const {
    const auto [line, x] = width_.divide(tap);
    const auto [z, y] = height_.divide(line);
    return {{z, y, x}};
  }

 private:
  Divisor height_, width_;
};

}  // namespace trtconv
