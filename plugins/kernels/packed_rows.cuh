// Rows of INT8 channels, padded with zeros to a multiple of 16. They travel as int32 tensors, which no TensorRT
// converts.
#pragma once

#include <cmath>

#include "core/attributes.h"
#include "kernels/vector.cuh"

namespace trtconv {

inline Dim packed_words(const Dim& channels) { return (channels + (kVectorBytes - 1)) / kVectorBytes * 4; }

// The attribute of this name. A step of zero stands for none.
inline float step_from(const Attributes& attributes, const char* name) {
  const float step = attributes.real(name);
  require(step == 0 || (step > 0 && std::isnormal(step)), "'", name, "' must be positive and finite");
  return step;
}

// The bytes of an int32 tensor.
inline Tensor as_int8(Tensor words) {
  const int last = words.shape.rank() - 1;
  words.shape = words.shape.with(last, words.shape[last] * 4);
  words.type = DataType::kInt8;
  return words;
}

// Read and written as floats, in aligned runs of eight channels. A value is its integer times the step.
class PackedRows {
 public:
  PackedRows() = default;
  PackedRows(const Tensor& words, float step)
      : data_(words.as<uint2>()), runs_(static_cast<int>(words.size(1) / 2)), step_(step), per_step_(1 / step) {}

  __host__ __device__ explicit operator bool() const { return data_ != nullptr; }

  // A negative row gives anything.
  __device__ void add_to(int row, int channel, float (&values)[kRunWidth]) const {
    const uint2 run = __ldg(address(max(row, 0), channel));
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i)
      values[i] = fmaf(static_cast<int8_t>((i < 4 ? run.x : run.y) >> (i % 4 * 8)), step_, values[i]);
  }

  // Rounds to even and saturates, as ONNX's QuantizeLinear does. A negative row is skipped.
  __device__ void store(int row, int channel, const float (&values)[kRunWidth]) const {
    const uint2 run = {pack(values), pack(values + 4)};
    if (row >= 0) *address(row, channel) = run;
  }

  // For the run that holds the last `count` channels, which also zeroes the padding.
  __device__ void store_last(int row, int channel, int count, const float (&values)[kRunWidth]) const {
    float real[kRunWidth];
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) real[i] = i < count ? values[i] : 0.f;
    store(row, channel, real);
    if (row >= 0 && channel % kVectorBytes == 0) *address(row, channel + kRunWidth) = {0, 0};
  }

 private:
  __device__ uint2* address(int row, int channel) const { return data_ + (int64_t{row} * runs_ + channel / kRunWidth); }

  // Each instruction puts its two values below the bytes that it is given, the first one higher.
  __device__ uint32_t pack(const float* four) const {
    uint32_t word = 0;
#pragma unroll
    for (int i = 2; i >= 0; i -= 2) {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
          : "+r"(word)
          : "r"(__float2int_rn(four[i + 1] * per_step_)), "r"(__float2int_rn(four[i] * per_step_)));
    }
    return word;
  }

  uint2* data_ = nullptr;
  int runs_ = 0;
  float step_ = 0, per_step_ = 0;
};

}  // namespace trtconv
