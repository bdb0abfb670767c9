// A GPU that runs nothing, and refuses the launches that a real one of its size would. The linker puts it in the place
// of the CUDA runtime's functions, so that the host's side of a launch can be tested for GPUs that are not there.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <set>

#include "capi/trtconv.h"

namespace {

int capability = 90, multiprocessors = 132, shared_bytes = 227 << 10, launches = 0;
std::set<const void*> with_more_shared_memory;

// The limits of the driver's cuTensorMapEncodeTiled.
CUresult encode_tiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void*, const cuuint64_t* sizes,
                      const cuuint64_t* strides, const cuuint32_t* box, ...) {
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] == 0 || sizes[axis] > 1ull << 32 || box[axis] == 0 || box[axis] > 256 ||
        (axis > 0 && strides[axis - 1] % 16 != 0))
      return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

TRTCONV_API void dry_device_become(int compute_capability, int multiprocessor_count, int most_shared_bytes) {
  capability = compute_capability, multiprocessors = multiprocessor_count, shared_bytes = most_shared_bytes;
}
TRTCONV_API int dry_device_launches() { return launches; }

cudaError_t __wrap_cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }
cudaError_t __wrap_cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return *value = capability / 10, cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor: return *value = capability % 10, cudaSuccess;
    case cudaDevAttrMultiProcessorCount: return *value = multiprocessors, cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return *value = shared_bytes, cudaSuccess;
    case cudaDevAttrReservedSharedMemoryPerBlock: return *value = capability >= 80 ? 1024 : 0, cudaSuccess;
    default: return cudaErrorNotSupported;
  }
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long, void*) {
  *function = reinterpret_cast<void*>(encode_tiled);
  return capability == 90 ? cudaSuccess : cudaErrorNotSupported;
}

cudaError_t __wrap_cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  with_more_shared_memory.insert(kernel);
  return bytes <= shared_bytes ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t __wrap_cudaOccupancyMaxActiveClusters(int* clusters, const void*, const cudaLaunchConfig_t* launch) {
  *clusters = multiprocessors / launch->attrs[0].val.clusterDim.x;
  return capability == 90 ? cudaSuccess : cudaErrorNotSupported;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel, void**) {
  const dim3 grid = launch->gridDim, block = launch->blockDim;
  const size_t limit = with_more_shared_memory.count(kernel) ? shared_bytes : 48 << 10;
  ++launches;
  if (launch->dynamicSmemBytes > limit) return cudaErrorInvalidValue;
  for (unsigned i = 0; i < launch->numAttrs; ++i) {
    const cudaLaunchAttribute& attribute = launch->attrs[i];
    if (attribute.id == cudaLaunchAttributeClusterDimension &&
        (capability != 90 || grid.x % attribute.val.clusterDim.x))
      return cudaErrorInvalidClusterSize;
  }
  const bool fits = grid.x < 1u << 31 && grid.y < 1 << 16 && grid.z < 1 << 16 && block.x * block.y * block.z <= 1024;
  return fits ? cudaSuccess : cudaErrorInvalidConfiguration;
}
}
