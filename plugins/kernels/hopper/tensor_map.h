// Descriptions of tensors for TMA.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "core/tensor.h"

namespace trtconv::hopper {

struct Axis {
  int64_t size;
  int64_t stride;  // In elements. That of the first axis is 1.
  int box;         // How much one copy takes.
  int step = 1;    // It takes every so many.
};

// The fastest axis comes first, and its box is 32 or 128 bytes, swizzled. What lies outside is read as zero, and FP32
// is rounded to TF32.
CUtensorMap make_tensor_map(const Tensor& tensor, std::initializer_list<Axis> axes);

}  // namespace trtconv::hopper
