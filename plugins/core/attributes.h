#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/error.h"

namespace trtconv {

// A node's attributes. Each getter throws if the attribute is missing, of another kind, or out of range.
class TRTCONV_EXPORT Attributes {
 public:
  using Ints = std::vector<int32_t>;
  using Floats = std::vector<float>;
  using Value = std::variant<Ints, Floats, std::string>;

  // Keeps products of two attributes, and their sums with a coordinate, far from overflow.
  static constexpr int32_t kLargest = 1 << 24;

  void set(const std::string& name, Value value) { values_[name] = std::move(value); }
  const std::map<std::string, Value>& all() const { return values_; }

  const Ints& integers(const std::string& name, int32_t smallest, int32_t largest = kLargest) const;
  int32_t integer(const std::string& name, int32_t smallest, int32_t largest = kLargest) const;
  bool flag(const std::string& name) const { return integer(name, 0, 1) != 0; }
  const Floats& reals(const std::string& name) const;
  float real(const std::string& name) const;
  const std::string& text(const std::string& name) const;
  // The position of the attribute's text among `options`.
  int choice(const std::string& name, std::initializer_list<std::string_view> options) const;

 private:
  template <class T>
  const T& get(const std::string& name, const char* kind) const;

  std::map<std::string, Value> values_;
};

}  // namespace trtconv
