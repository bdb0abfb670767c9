// An order of a sparse layer's rows in which those that lack the same taps share a tile, which then skips those taps.
#pragma once

#include "core/tensor.h"

namespace trtconv {

constexpr int kMostSortedTaps = 31;

// `order` is [taps + 2, rows]: the map's columns in the new order, then the row that each came from, and then a mask
// of the taps that its tile has. Rows are sorted within chunks, which keeps a tile's inputs near each other.
void order_rows(const Tensor& map, const Tensor& count, int* order, cudaStream_t stream);

}  // namespace trtconv
