#include "kernels/device.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "build_info.h"
#include "core/error.h"

namespace trtconv {
namespace {

// Whether this GPU runs code that was compiled for sm_90 or later. PTX for compute_80 does not wait for earlier
// kernels.
bool has_pdl_code(int capability) {
  for (int code = capability; code >= std::max(90, capability / 10 * 10); --code) {
    if (std::strstr(TRTCONV_BUILD_INFO, ("sm_" + std::to_string(code)).c_str())) return true;
  }
  return false;
}

}  // namespace

Device current_device() {
  static const bool portable_only = [] {
    const char* value = std::getenv("TRTCONV_PORTABLE");
    return value != nullptr && std::string_view(value) == "1";
  }();
  static const int most_shared_bytes = [] {
    const char* value = std::getenv("TRTCONV_SHARED_KIB");
    if (value == nullptr) return INT_MAX;
    const int kib = std::atoi(value);
    require(kib >= 64 && kib <= 1024, "TRTCONV_SHARED_KIB is '", value, "', but must be a number from 64 up");
    return kib << 10;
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
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  const bool hopper = TRTCONV_HAS_SM90A && capability == 90 && !portable_only && shared_bytes <= most_shared_bytes;
  return {attribute(cudaDevAttrMultiProcessorCount),
          capability,
          static_cast<size_t>(std::min(shared_bytes, most_shared_bytes)),
          static_cast<size_t>(attribute(cudaDevAttrReservedSharedMemoryPerBlock)),
          hopper,
          !portable_only && driver >= 12030 && has_pdl_code(capability)};
}

}  // namespace trtconv
