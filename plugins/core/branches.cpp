#include "core/branches.h"

#include <algorithm>
#include <optional>

#include "core/error.h"

namespace trtconv {
namespace {

using Nodes = std::vector<cudaGraphNode_t>;

// What the stream's next launch would wait for, or nothing if it is not captured.
std::optional<Nodes> last_captured(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t* nodes = nullptr;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  const cudaError_t result = cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, nullptr, &count);
#else
  const cudaError_t result = cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &count);
#endif
  // It fails where an earlier node has an edge of a special kind, which only this stream's own order keeps.
  if (result != cudaSuccess) cudaGetLastError();
  if (result != cudaSuccess || status != cudaStreamCaptureStatusActive) return std::nullopt;
  return Nodes(nodes, nodes + count);
}

void continue_after(cudaStream_t stream, Nodes nodes) {
#if CUDART_VERSION >= 13000
  const cudaError_t result = cudaStreamUpdateCaptureDependencies(stream, nodes.data(), nullptr, nodes.size(),
                                                                 cudaStreamSetCaptureDependencies);
#else
  const cudaError_t result =
      cudaStreamUpdateCaptureDependencies(stream, nodes.data(), nodes.size(), cudaStreamSetCaptureDependencies);
#endif
  check_cuda(result, "branch a graph");
}

}  // namespace

void launch_branches(cudaStream_t stream, const std::vector<Branch>& branches) {
  const std::optional<Nodes> start = branches.size() > 1 ? last_captured(stream) : std::nullopt;
  if (!start) {
    for (const Branch& branch : branches) branch();
    return;
  }
  Nodes ends;
  for (const Branch& branch : branches) {
    continue_after(stream, *start);
    branch();
    const std::optional<Nodes> end = last_captured(stream);
    require(end.has_value(), "the capture of a graph has failed");
    if (*end == *start) continue;
    for (cudaGraphNode_t node : *end) {
      if (std::find(ends.begin(), ends.end(), node) == ends.end()) ends.push_back(node);
    }
  }
  continue_after(stream, ends.empty() ? *start : ends);
}

}  // namespace trtconv
