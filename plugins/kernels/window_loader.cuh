// The loader of plain convolutions: A(row, tap) is a copy of the input's pixel under that tap, or zero.
#pragma once

#include "core/convolution.h"
#include "kernels/gemm/launch.cuh"
#include "kernels/pixel_order.cuh"

namespace trtconv {

// Every pixel of the output.
struct AllPixels {
  static constexpr bool kOnDevice = false;
  static constexpr bool kHasBackground = false;
  static constexpr int kMostAxes = 3;

  AllPixels(const WindowGeometry& window, int64_t batch)
      : order(window), total(static_cast<int>(batch * window.output[0] * window.output[1] * window.output[2])) {}

  __host__ __device__ int count() const { return total; }
  __device__ Pixel operator()(int row) const { return order(row); }

  StripOrder order;
  int total;
};

// `Pixels` says which pixel of the output a row is, and may have a background for the input's inactive pixels.
template <class T, class Pixels>
struct WindowLoader : gemm::LoaderBase<T> {
  static constexpr bool kRowsOnDevice = Pixels::kOnDevice;
  static constexpr int kFirstAxis = 3 - Pixels::kMostAxes;

  // `staged` is as `stage_input` leaves it for these groups.
  WindowLoader(const Tensor& staged, int groups, const WindowGeometry& window, const Pixels& pixels)
      : input(staged), window(window), pixels(pixels), tap_order(window.kernel), group_vectors(input.pitch / groups) {}

  __device__ int rows() const { return pixels.count(); }
  __device__ int output_pixel(int row) const { return pixels(row).index; }

  class Cursor {
   public:
    __device__ Cursor(const WindowLoader& loader, const gemm::WorkTile& work, const gemm::KSlice&) : loader_(loader) {
      const WindowGeometry& g = loader.window;
      [[maybe_unused]] int images[gemm::kRowsPerThread];
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) {
        const Pixel pixel = loader.pixels(min(work.first_row + gemm::thread_row(i), loader.rows() - 1));
        uint32_t first = pixel.image;  // Wraps only where nothing is read.
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
          origins_[i][axis] = pixel.at[axis] * g.stride[axis] - g.pad[axis];
          first = first * g.input[axis] + origins_[i][axis];
        }
        first_vectors_[i] = first * loader.input.pitch + work.group * loader.group_vectors;
        if constexpr (Pixels::kHasBackground) images[i] = pixel.image;
      }
      if constexpr (Pixels::kHasBackground) {
        if (loader.pixels.background) find_inactive_taps(images);
      }
    }

    template <int, class Writer>
    __device__ void fetch(const gemm::KSlice& slice, const gemm::KSlice&, const Writer& writer) const {
      const WindowGeometry& g = loader_.window;
      TapOrder::Tap tap = loader_.tap_order(slice.tap);
      uint32_t step = 0;
#pragma unroll
      for (int axis = kFirstAxis; axis < 3; ++axis) {
        tap.at[axis] *= g.dilation[axis];
        step = step * g.input[axis] + tap.at[axis];
      }
      step = step * loader_.input.pitch + slice.vector;
      uint32_t vectors[gemm::kRowsPerThread];
      bool inside[gemm::kRowsPerThread];
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) {
        vectors[i] = first_vectors_[i] + step, inside[i] = true;
#pragma unroll
        for (int axis = kFirstAxis; axis < 3; ++axis)
          inside[i] &= origins_[i][axis] + tap.at[axis] < static_cast<uint32_t>(g.input[axis]);
      }
      if constexpr (Pixels::kHasBackground) {
        if (loader_.pixels.background) {
#pragma unroll
          for (int i = 0; i < gemm::kRowsPerThread; ++i) {
            const bool inactive = inactive_[i / 2] >> (i % 2 * kMostBackgroundTaps + slice.tap) & 1;
            writer.template copy<gemm::Cache::kL1>(
                i, (inactive ? loader_.pixels.background : loader_.input.data) + (inside[i] ? vectors[i] : 0),
                inside[i] ? slice.channels * sizeof(T) : 0);
          }
          return;
        }
      }
      writer.template copy_rows<gemm::Cache::kL1>(loader_.input, vectors, inside, slice.channels);
    }

   private:
    // The lanes of a load group look at two taps each, and exchange them.
    __device__ void find_inactive_taps(const int (&images)[gemm::kRowsPerThread]) {
      const WindowGeometry& g = loader_.window;
#pragma unroll
      for (int j = 0; j < 2 * gemm::kRowsPerThread; ++j) {
        const int i = j / 2, tap = j % 2 * gemm::kLoadGroupLanes + gemm::load_lane();
        const TapOrder::Tap place = loader_.tap_order(tap);
        const uint32_t y = origins_[i][1] + place.at[1] * g.dilation[1],
                       x = origins_[i][2] + place.at[2] * g.dilation[2];
        if (place.at[0] == 0 && y < g.input[1] && x < g.input[2])
          inactive_[i / 2] |= uint32_t{!loader_.pixels.is_set(images[i], y * g.input[2] + x)}
                              << (i % 2 * kMostBackgroundTaps + tap);
      }
#pragma unroll
      for (int lanes = 1; lanes < gemm::kLoadGroupLanes; lanes *= 2) {
        for (uint32_t& bits : inactive_) bits |= __shfl_xor_sync(~0u, bits, lanes);
      }
    }

    const WindowLoader& loader_;
    uint32_t origins_[gemm::kRowsPerThread][3], first_vectors_[gemm::kRowsPerThread];
    uint32_t inactive_[2] = {};  // A bit for each tap of each row.
  };

  VectorMap<T> input;
  WindowGeometry window;
  Pixels pixels;
  TapOrder tap_order;
  uint32_t group_vectors;
};

}  // namespace trtconv
