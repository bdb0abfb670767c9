// Checks on the tensors of point clouds, whose rows are real up to a count that only the device knows.
#pragma once

#include "core/convolution.h"

namespace trtconv {

// An absent count means all rows.
inline void check_rows(const Tensor& rows, const Tensor& count) {
  rows.require_rank(2);
  count.require_shape({1});
  require(!rows.shape[0].known() || rows.size(0) < (1 << 28), rows.name, " has 2^28 rows or more");
}

// Rows of the batch and then `rank` coordinates.
inline void check_sites(const Tensor& coordinates, const Tensor& count, int rank) {
  require(rank == 2 || rank == 3, "sites have two or three spatial axes");
  check_rows(coordinates, count);
  coordinates.require_shape({coordinates.shape[0], rank + 1});
}

}  // namespace trtconv
