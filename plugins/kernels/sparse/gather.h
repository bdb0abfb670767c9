// The inputs by which a sparse convolution gathers its rows.
#pragma once

#include "core/rows.h"
#include "kernels/row_order.h"

namespace trtconv::sparse {

// A *map of lines* has a word for each three taps along x, since their rows are consecutive where the rows are sorted
// by cell. The low bits say which of the three exist, and the others hold the first one's row. Its last row has masks.
constexpr int kLineTaps = 3;

struct Gather {
  // Of the output.
  Dim rows() const { return map ? map.shape[1] : features.shape[0]; }

  void check(const Tensor& weight) const {
    check_rows(features, count);
    joined.require_rank(2);
    if (joined) joined.require_shape({features.shape[0], joined.shape[1]});
    weight.require_rank(3);
    require(weight.volume() > 0 && weight.volume() <= INT32_MAX, "weight is empty, or has 2^31 elements or more");
    const int64_t taps = weight.size(1);
    require(map || (taps == 1 && !order && !lines), "without a map a layer has one tap, and no order");
    require(!lines || (taps % kLineTaps == 0 && !order), "a map of lines has three taps a line, and no order");
    require(!(order || lines) || taps <= kMostSortedTaps, "the map has too many taps for masks");
    map.require_rank(2);
    map.require_shape({lines ? taps / kLineTaps + 1 : taps, rows()});
    order.require_shape({taps + 2, rows()});
    const Dim entries = (order ? order : map).shape.volume();
    require(!entries.known() || entries.value() <= INT32_MAX, "the map has 2^31 elements or more");
  }

  Tensor features;
  Tensor joined;  // Its channels follow those of `features`.
  Tensor map;     // Without one, each row reads itself.
  Tensor count, order;
  bool lines;
};

}  // namespace trtconv::sparse
