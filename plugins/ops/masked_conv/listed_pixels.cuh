#pragma once

#include "kernels/pixel_order.cuh"
#include "ops/masked_conv/masked_conv.h"

namespace trtconv {

// The rows from `count()` on are the inactive pixels. A list is a tensor of the graph, so it is not trusted.
struct ListedPixels {
  static constexpr bool kOnDevice = true;
  static constexpr bool kHasBackground = false;
  static constexpr int kMostAxes = 2;

  explicit ListedPixels(const MaskedConvLaunch& launch)
      : list(launch.pixels.as<int>()),
        active(launch.count.as<int>()),
        size(static_cast<int>(launch.pixels.volume())),
        images(launch.input.size(0) / launch.pixels.size(0)),
        order(launch.window.output) {}

  __device__ int count() const { return max(0, min(*active, size)) * images.value(); }
  __device__ int index(int row) const {
    const auto [entry, image] = images.divide(row);
    return image * size + min(static_cast<unsigned>(list[entry]), size - 1u);
  }
  __device__ Pixel operator()(int row) const { return order(index(row)); }

  const int *list, *active;
  int size;
  Divisor images;  // That share one mask.
  RasterOrder order;
};

// The input's inactive pixels are read from a background, if the layer has one.
struct PixelsOnBackground : ListedPixels {
  static constexpr bool kHasBackground = true;

  explicit PixelsOnBackground(const MaskedConvLaunch& launch)
      : ListedPixels(launch),
        mask_pitch(launch.input_mask && launch.input_mask.size(0) > 1 ? static_cast<int>(launch.input_mask.volume(1))
                                                                      : 0),
        mask(launch.input_mask.as<int>()),
        background(launch.background.as<uint4>()) {}

  __device__ bool is_set(int image, int pixel) const { return __ldg(mask + (image * mask_pitch + pixel)) != 0; }

  int mask_pitch;
  const int* mask;
  const uint4* background;
};

}  // namespace trtconv
