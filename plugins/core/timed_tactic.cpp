#include "core/timed_tactic.h"

#include <iterator>

namespace trtconv {

TimedTactic::TimedTactic(const Attributes& attributes) {
  if (!attributes.all().count("tactic") || attributes.text("tactic") == "auto") return;
  std::istringstream text(attributes.text("tactic"));
  text.imbue(std::locale::classic());
  const bool has_tile = text >> kernel_ >> tile_columns_ >> splits_ && tile_columns_ >= 0 && splits_ >= 0;
  output_shape_.assign(std::istream_iterator<int64_t>(text), {});
  require(has_tile && text.eof() && splits_ <= 64,
          "the attribute 'tactic' is neither 'auto' nor a kernel, a tile's columns, its split-K and a shape");
}

bool TimedTactic::try_launch(const Operator& op, Call call) const {
  const Tensor& output = call.outputs.front();
  if (!*this || output.shape.rank() != static_cast<int>(output_shape_.size())) return false;
  for (int axis = 0; axis < output.shape.rank(); ++axis) {
    if (output.size(axis) != output_shape_[axis]) return false;
  }
  call.tactic = {tile_columns_, splits_, call.tactic.portable, kernel_.c_str()};
  return guarded([&] { op.launch(call); });
}

}  // namespace trtconv
