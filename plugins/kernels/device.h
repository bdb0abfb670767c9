#pragma once

#include <cstddef>

namespace trtconv {

struct Device {
  int sm_count;
  int compute_capability;  // 90 for sm_90.
  size_t shared_bytes;     // The most that one block may ask for.
  // Whether the sm_90a kernels are in this build, fit this GPU, and are not turned off by TRTCONV_PORTABLE=1.
  bool hopper;
  // Whether to use programmatic dependent launch. Older drivers cannot capture that in a graph.
  bool pdl;
};

// The calling thread's current GPU.
Device current_device();

}  // namespace trtconv
