// Launches that do not depend on each other.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <vector>

namespace trtconv {

using Branch = std::function<void()>;

// In turn on `stream`. While a CUDA graph is captured, they become parallel branches of it.
void launch_branches(cudaStream_t stream, const std::vector<Branch>& branches);

}  // namespace trtconv
