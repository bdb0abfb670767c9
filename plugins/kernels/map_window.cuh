// A rectangle of an image in shared memory, 128 bytes of channels a pixel, for bilinear sampling.
//
// Where neighbouring threads sample different pixels, L1 serves one of them a cycle, and shared memory serves eight.
#pragma once

#include <algorithm>

#include "kernels/gemm/instructions.cuh"
#include "kernels/interpolation.cuh"

namespace trtconv {

constexpr int kWindowPixelBytes = 8 * kVectorBytes;

// A window holds the cells that a tile's taps reach without offsets, and as wide a margin as its memory allows.
// Two cells of zeros around the image serve every sample that lies outside it.
struct WindowShape {
  static constexpr int kBorder = 2, kWidestMargin = 6;

  WindowShape() = default;
  WindowShape(int reach_y, int reach_x, int image_height, int image_width, int bytes)
      : image{image_height, image_width} {
    for (margin = kWidestMargin;; --margin) {
      height = std::min(reach_y + 2 * margin, image_height + 2 * kBorder);
      width = Divisor(std::min(reach_x + 2 * margin, image_width + 2 * kBorder));
      if (int64_t{height} * width.value() * kWindowPixelBytes <= bytes || margin == 0) break;
    }
  }
  // With less, too many samples would fall outside.
  bool useful() const { return margin >= 3; }
  int bytes() const { return height * width.value() * kWindowPixelBytes; }

  int image[2];
  int margin, height;
  Divisor width;
};

// A load group of eight threads shares a pixel, and each has one vector of it.
template <class T>
class MapWindow {
 public:
  // Where a sample lies. One outside the window has a harmless address.
  struct Place {
    bool inside;
    uint32_t address;
    float y_fraction, x_fraction;
  };

  // `y` and `x` are the first cell that the tile's taps reach.
  __device__ MapWindow(const WindowShape& shape, int y, int x)
      : shape_(shape),
        top_(corner(y, shape.image[0], shape.height)),
        left_(corner(x, shape.image[1], shape.width.value())) {}

  // The caller synchronises the load groups before and after. A thread without a vector passes -1.
  __device__ void fill(uint32_t memory, const VectorMap<T>& map, int image, int vector, int load_group,
                       int load_groups) {
    address_ = memory + threadIdx.x % 8 * kVectorBytes;
    for (int cell = load_group; cell < shape_.height * shape_.width.value(); cell += load_groups) {
      const auto [row, column] = shape_.width.divide(cell);
      const unsigned y = top_ + row, x = left_ + column;
      const bool real = vector >= 0 && y < shape_.image[0] && x < shape_.image[1];
      const uint32_t source = real ? ((image * shape_.image[0] + y) * shape_.image[1] + x) * map.pitch + vector : 0;
      gemm::copy_async<gemm::Cache::kL2Only>(address_ + cell * kWindowPixelBytes, map.address(source),
                                             real ? kVectorBytes : 0);
    }
    gemm::commit_copies();
    gemm::wait_for_copies<0>();
  }

  __device__ Place locate(int base_y, int base_x, float dy, float dx) const {
    Place place;
    const unsigned row = split(base_y, dy, shape_.image[0], place.y_fraction) - top_;
    const unsigned column = split(base_x, dx, shape_.image[1], place.x_fraction) - left_;
    place.inside = row < shape_.height - 1 && column < shape_.width.value() - 1;
    place.address = address_ + (place.inside ? row * shape_.width.value() + column : 0) * kWindowPixelBytes;
    return place;
  }

  __device__ Vector<T> read(const Place& place, float factor) const {
    Vector<T> corners[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      corners[i] = gemm::load_shared<T>(place.address + (i / 2 * shape_.width.value() + i % 2) * kWindowPixelBytes);
    return blend_bilinear(corners, place.y_fraction, place.x_fraction, factor);
  }

 private:
  __device__ int corner(int first, int image_size, int size) const {
    return max(-WindowShape::kBorder, min(first - shape_.margin, image_size + WindowShape::kBorder - size));
  }

  // Every cell outside the image is moved onto its border.
  __device__ static int split(int base, float offset, int size, float& fraction) {
    return max(-WindowShape::kBorder, min(static_cast<int>(split_offset(base, offset, fraction)), size));
  }

  const WindowShape& shape_;
  int top_, left_;
  uint32_t address_ = 0;
};

}  // namespace trtconv
