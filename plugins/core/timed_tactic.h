#pragma once

#include <string>

#include "core/operator.h"

namespace trtconv {

// What a build found quickest for a layer at one shape. docs/formats.md describes its attribute, `tactic`.
class TimedTactic {
 public:
  TimedTactic() = default;
  explicit TimedTactic(const Attributes& attributes);

  explicit operator bool() const { return !kernel_.empty(); }
  // Whether it launched the layer. Not at another shape, nor if this library or GPU lacks the kernel.
  bool try_launch(const Operator& op, Call call) const;

 private:
  std::string kernel_;
  int32_t tile_columns_ = 0, splits_ = 0;
  std::vector<int64_t> output_shape_;
};

}  // namespace trtconv
