// A view of a tensor that the host owns.
#pragma once

#include <cstddef>
#include <vector>

#include "core/precision.h"
#include "core/shape.h"

namespace trtconv {

enum class Layout : int32_t {
  kLinear = 0,
  // Axis 1 runs fastest, padded to a multiple of 8. Padding is never read, and is written as zero.
  kChannelsLast = 1,
};

// Of channels-last tensors and of packed weights. Engines store both, so it cannot change.
constexpr int kChannelAlignment = 8;

constexpr int64_t padded_channels(int64_t channels) {
  return (channels + kChannelAlignment - 1) / kChannelAlignment * kChannelAlignment;
}

struct Tensor {
  Shape shape;  // In logical order, whatever the layout.
  DataType type = DataType::kAbsent;
  Layout layout = Layout::kLinear;
  void* data = nullptr;
  const char* name = "";

  explicit operator bool() const { return type != DataType::kAbsent; }
  // Rows that need no padding are the same in both layouts.
  bool channels_last() const {
    return layout == Layout::kChannelsLast || (shape.rank() == 2 && size(1) % kChannelAlignment == 0);
  }
  int64_t size(int axis) const { return shape[axis].value(); }
  int64_t volume(int first_axis = 0) const { return shape.volume(first_axis).value(); }
  size_t bytes() const { return volume() * size_of(type); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  void require_rank(int rank) const {
    require(!*this || shape.rank() == rank, name, " has shape ", shape, ", but must have ", rank, " axes");
  }
  // Passes for an optional input that was left out.
  void require_shape(const Shape& expected) const {
    require(!*this || shape.may_equal(expected), name, " has shape ", shape, ", but ", expected, " is expected");
  }
};

// An operator's inputs or outputs in their declared order. Those left out are absent.
using Tensors = std::vector<Tensor>;

}  // namespace trtconv
