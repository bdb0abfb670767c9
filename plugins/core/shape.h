// Shapes whose dimensions are numbers or the host's symbolic expressions, so that one function serves both.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "core/error.h"

namespace trtconv {

class Dim;

enum class DimOperation { kAdd, kSubtract, kMultiply, kFloorDivide };

// Implemented by a host that has symbolic dimensions.
class DimAlgebra {
 public:
  virtual Dim apply(DimOperation operation, const Dim& left, const Dim& right) = 0;

 protected:
  ~DimAlgebra() = default;
};

class Dim {
 public:
  Dim(int64_t value = 0) : value_(value) {}  // NOLINT(google-explicit-constructor): a number is a dimension
  Dim(const void* symbol, DimAlgebra& algebra) : symbol_(symbol), algebra_(&algebra) {}

  bool known() const { return symbol_ == nullptr; }
  const void* symbol() const { return symbol_; }
  int64_t value() const {
    require(known(), "channel counts and kernel sizes cannot be dynamic");
    return value_;
  }
  // False only where the two are known to differ. Concrete shapes are checked again before each launch.
  bool may_equal(const Dim& other) const { return !known() || !other.known() || value_ == other.value_; }

  friend Dim operator+(const Dim& a, const Dim& b) { return apply(DimOperation::kAdd, a, b); }
  friend Dim operator-(const Dim& a, const Dim& b) { return apply(DimOperation::kSubtract, a, b); }
  friend Dim operator*(const Dim& a, const Dim& b) { return apply(DimOperation::kMultiply, a, b); }
  // Rounds down. The divisor must be positive.
  friend Dim operator/(const Dim& a, const Dim& b) { return apply(DimOperation::kFloorDivide, a, b); }
  friend std::ostream& operator<<(std::ostream& out, const Dim& dim) {
    return dim.known() ? out << dim.value_ : out << '?';
  }

 private:
  static Dim apply(DimOperation operation, const Dim& a, const Dim& b) {
    if (DimAlgebra* algebra = a.algebra_ ? a.algebra_ : b.algebra_) return algebra->apply(operation, a, b);
    int64_t result = 0;
    bool overflow = false;
    switch (operation) {
      case DimOperation::kAdd: overflow = __builtin_add_overflow(a.value_, b.value_, &result); break;
      case DimOperation::kSubtract: overflow = __builtin_sub_overflow(a.value_, b.value_, &result); break;
      case DimOperation::kMultiply: overflow = __builtin_mul_overflow(a.value_, b.value_, &result); break;
      case DimOperation::kFloorDivide: result = a.value_ / b.value_ - (a.value_ % b.value_ < 0); break;
    }
    require(!overflow, "a size does not fit in 64 bits");
    return result;
  }

  int64_t value_ = 0;
  const void* symbol_ = nullptr;
  DimAlgebra* algebra_ = nullptr;
};

class Shape {
 public:
  static constexpr int kMaxRank = 8;

  Shape() = default;
  Shape(std::initializer_list<Dim> dims) {
    for (const Dim& dim : dims) append(dim);
  }

  int rank() const { return rank_; }
  const Dim& operator[](int axis) const { return dims_.at(axis); }
  void append(const Dim& dim) {
    require(rank_ < kMaxRank, "a tensor has more than 8 axes");
    dims_[rank_++] = dim;
  }
  Shape with(int axis, const Dim& dim) const {
    Shape result = *this;
    result.dims_.at(axis) = dim;
    return result;
  }
  // The product of the dimensions from `first_axis` on.
  Dim volume(int first_axis = 0) const {
    Dim product = 1;
    for (int axis = first_axis; axis < rank_; ++axis) product = product * dims_[axis];
    return product;
  }
  bool may_equal(const Shape& other) const {
    if (rank_ != other.rank_) return false;
    for (int axis = 0; axis < rank_; ++axis) {
      if (!dims_[axis].may_equal(other[axis])) return false;
    }
    return true;
  }

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    out << '[';
    for (int axis = 0; axis < shape.rank_; ++axis) out << (axis ? ", " : "") << shape[axis];
    return out << ']';
  }

 private:
  std::array<Dim, kMaxRank> dims_;
  int rank_ = 0;
};

}  // namespace trtconv
