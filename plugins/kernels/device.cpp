#include "kernels/device.h"

#include <cstdlib>
#include <string_view>

#include "core/error.h"

namespace trtconv {

Device current_device() {
  static const bool portable_only = [] {
    const char* value = std::getenv("TRTCONV_PORTABLE");
    return value != nullptr && std::string_view(value) == "1";
  }();
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal), "find a GPU");
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, ordinal), "describe the GPU");
    return value;
  };
  const int capability =
      10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  int driver = 0;
  check_cuda(cudaDriverGetVersion(&driver), "describe the driver");
  const bool hopper = TRTCONV_HAS_SM90A && capability == 90 && !portable_only;
  return {attribute(cudaDevAttrMultiProcessorCount), capability,
          static_cast<size_t>(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)), hopper, hopper && driver >= 12030};
}

}  // namespace trtconv
