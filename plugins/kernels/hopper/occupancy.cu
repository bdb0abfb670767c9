#include <map>
#include <mutex>

#include "kernels/hopper/occupancy.h"
#include "kernels/launching.cuh"

namespace trtconv::hopper {

__global__ void never_launched() { pdl_wait(); }

int resident_clusters(int blocks) {
  static std::mutex mutex;
  static std::map<std::pair<int, int>, int> known;
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal), "find a GPU");
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = known.try_emplace({ordinal, blocks}, 0);
  if (is_new) {
    const size_t bytes = current_device().shared_bytes;
    cudaLaunchAttribute cluster = cluster_attribute(blocks);
    const cudaLaunchConfig_t config = {static_cast<unsigned>(blocks), 32, bytes, nullptr, &cluster, 1};
    if (cudaFuncSetAttribute(never_launched, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes) != cudaSuccess ||
        cudaOccupancyMaxActiveClusters(&entry->second, never_launched, &config) != cudaSuccess) {
      cudaGetLastError();  // Every layer also runs without clusters.
    }
  }
  return entry->second;
}

}  // namespace trtconv::hopper
