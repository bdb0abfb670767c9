#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace trtconv {

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Divides numbers from 0 to 2^31 - 1 by a multiplication and a shift (Granlund and Montgomery's method).
class Divisor {
 public:
  struct Result {
    int quotient, remainder;
  };

  Divisor() = default;
  explicit Divisor(int64_t divisor) : divisor_(static_cast<int>(divisor < 1 ? 1 : divisor)) {
    while ((int64_t{1} << shift_) < divisor_) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor_) << 32) / divisor_ + 1);
  }

  __host__ __device__ int value() const { return divisor_; }
  __device__ Result divide(int n) const {
    const int quotient = static_cast<int>((__umulhi(n, multiplier_) + n) >> shift_);
    return {quotient, n - quotient * divisor_};
  }

 private:
  int divisor_ = 1;
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace trtconv
