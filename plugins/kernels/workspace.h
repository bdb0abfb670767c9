// How operators divide their workspace.
#pragma once

#include "core/operator.h"

namespace trtconv {

// Hands out aligned parts of a call's workspace, and refuses to go beyond it. Without a call it only adds up their
// sizes, so one function can do both.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(const Call& call)
      : data_(static_cast<char*>(call.workspace)), capacity_(call.workspace_bytes), bounded_(true) {}

  template <class T>
  T* take(int64_t count) {
    require(
        !bounded_ || count * sizeof(T) <= left(), "a kernel needs more than the ", capacity_,
        " bytes of workspace that the node's version asked for. Build the engine again from the portable ONNX file");
    T* part = data_ ? reinterpret_cast<T*>(data_ + used_) : nullptr;
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return part;
  }
  size_t used() const { return used_; }
  size_t left() const { return capacity_ > used_ ? capacity_ - used_ : 0; }

 private:
  static constexpr size_t kAlignment = 256;

  char* data_ = nullptr;
  size_t capacity_ = 0, used_ = 0;
  bool bounded_ = false;
};

// Space for `stage_input`, and for split-K's partial tiles. It is at most the input plus the output, or 16 MiB if
// that is more, unless padding the input's channels takes more.
size_t convolution_workspace_bytes(const Tensor& input, const Tensor& output, int groups = 1);
size_t staged_bytes(const Tensor& input, int groups = 1);

// `input` as a channels-last tensor in which each of `groups` groups starts at a multiple of 8 channels. That takes a
// copy into `scratch` unless it is so already.
Tensor stage_input(const Tensor& input, Scratch& scratch, cudaStream_t stream, int groups = 1);

}  // namespace trtconv
