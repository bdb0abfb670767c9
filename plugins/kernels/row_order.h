// An order of a sparse layer's rows in which those that lack the same taps share a tile, which then skips those taps.
#pragma once

#include "core/tensor.h"

namespace trtconv {

constexpr int kMostSortedTaps = 31;
// So many columns of a map share a mask, which has a bit for each tap that any of them has.
constexpr int kMaskRows = 32;

// `order` is [taps + 2, rows]: the map's columns in the new order, then the row that each came from, and then a mask
// of the taps that its `kMaskRows` columns have.
void order_rows(const Tensor& map, const Tensor& count, int* order, cudaStream_t stream);

}  // namespace trtconv
