#pragma once

#include <cstdint>

namespace trtconv {

// The bits that any lane of the warp has.
__device__ inline uint32_t any_lane(uint32_t bits) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(~0u, bits);
#else
  for (int lanes = 1; lanes < 32; lanes *= 2) bits |= __shfl_xor_sync(~0u, bits, lanes);
  return bits;
#endif
}

}  // namespace trtconv
