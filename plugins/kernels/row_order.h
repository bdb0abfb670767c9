// An order of a sparse layer's rows in which those that lack the same taps share a tile, which then skips those taps.
#pragma once

#include "kernels/workspace.h"

namespace trtconv {

// Rows are sorted within chunks, which takes one launch and keeps a tile's inputs near each other.
struct RowOrder {
  static constexpr int kMostTaps = 32;

  const int* rows = nullptr;            // Null if they keep their order.
  const uint32_t* tile_taps = nullptr;  // A mask for each tile, which is never zero.
  int least_rows = 0;  // With fewer real ones, neither array is written: the slowest tile would decide anyway.
};

// It sorts if that pays for a layer with this packed weight, and if there is space.
RowOrder order_rows(const Tensor& map, const Tensor& count, const Tensor& weight, Scratch& scratch,
                    cudaStream_t stream);

}  // namespace trtconv
