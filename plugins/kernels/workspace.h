// How operators divide their workspace.
#pragma once

#include "core/operator.h"

namespace trtconv {

// Hands out aligned parts of a workspace. Without one it only adds up their sizes, so one function can do both.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(const Call& call) : data_(static_cast<char*>(call.workspace)), capacity_(call.workspace_bytes) {}

  template <class T>
  T* take(int64_t count) {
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
};

// Room for `stage_input`, and for the sums of a split over K. It is at most the input plus the output, or 16 MiB if
// that is more, unless padding the input's channels takes more.
size_t convolution_workspace_bytes(const Tensor& input, const Tensor& output, int groups = 1);
size_t staged_bytes(const Tensor& input, int groups = 1);

// `input` as a channels-last tensor in which each of `groups` groups starts at a multiple of 8 channels. That takes a
// copy into `scratch` unless it is so already.
Tensor stage_input(const Tensor& input, Scratch& scratch, cudaStream_t stream, int groups = 1);

}  // namespace trtconv
