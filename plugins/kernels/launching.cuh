// Launching kernels. On Hopper, programmatic dependent launch (PDL) lets each start while the one before it ends.
#pragma once

#include <algorithm>

#include "core/error.h"
#include "kernels/device.h"
#include "kernels/integer.cuh"

namespace trtconv {

__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Every kernel calls this before it touches global memory, and before it returns.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  pdl_launch_dependents();
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // Blocks along x.
};

inline cudaLaunchAttribute cluster_attribute(unsigned blocks) {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {blocks, 1, 1};
  return attribute;
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
                   const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  const Device device = current_device();
  require(grid.shared_bytes <= device.shared_bytes, "a kernel needs more shared memory than this GPU has");
  if (grid.shared_bytes > 48 * 1024) {
    // The GPU's limit and not this launch's need, since another thread may launch the same kernel with more.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(device.shared_bytes)),
               "prepare a kernel (was trtconv built for this GPU?)");
  }
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config = {grid.blocks, grid.threads, grid.shared_bytes, stream, attributes, 0};
  if (device.pdl) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) attributes[config.numAttrs++] = cluster_attribute(grid.cluster);
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel (was trtconv built for this GPU?)");
}

inline unsigned block_count(int64_t items, int64_t items_per_block) {
  const int64_t blocks = ceil_div(items, items_per_block);
  require(blocks <= INT32_MAX, "the layer is too large for one launch");
  return static_cast<unsigned>(blocks);
}

constexpr int kForEachThreads = 256;
// The blocks that an SM runs at once, if they need few registers.
constexpr int kOneWave = 8;

template <class Body>
__global__ __launch_bounds__(kForEachThreads) void for_each_kernel(int64_t count, const __grid_constant__ Body body) {
  pdl_wait();
  const int64_t index = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x;
  if (index < count) body(index);
}

// Calls `body(index)` on the device for each index below `count`.
template <class Body>
void for_each(int64_t count, cudaStream_t stream, const Body& body) {
  launch_kernel(for_each_kernel<Body>, {block_count(count, kForEachThreads), kForEachThreads}, stream, count, body);
}

template <class Count, class Body>
__global__ __launch_bounds__(kForEachThreads) void for_each_counted_kernel(const __grid_constant__ Count count,
                                                                           const __grid_constant__ Body body) {
  pdl_wait();
  const uint32_t end = count();
  for (uint32_t index = blockIdx.x * kForEachThreads + threadIdx.x; index < end; index += gridDim.x * kForEachThreads)
    body(static_cast<int>(index));
}

// As `for_each`, up to a `count()` that only the device knows, and that is at most `capacity`. More blocks even out
// items that wait for long, but each block past the count costs a little.
template <class Count, class Body>
void for_each_counted(int64_t capacity, cudaStream_t stream, const Count& count, const Body& body,
                      int blocks_per_sm = 16) {
  require(capacity <= INT32_MAX, "the layer is too large for one launch");
  const unsigned blocks =
      std::min<unsigned>(block_count(capacity, kForEachThreads), blocks_per_sm * current_device().sm_count);
  launch_kernel(for_each_counted_kernel<Count, Body>, {blocks, kForEachThreads}, stream, count, body);
}

// `data` is at a multiple of 16 bytes.
void fill_ints(int* data, int64_t count, int value, cudaStream_t stream);

// Numbers the pairs of a pixel and a run of its channels so that neighbours in memory are neighbours in number.
class RunOrder {
 public:
  struct Item {
    int pixel, run;
  };

  RunOrder(int64_t pixels, int64_t runs, bool channels_last)
      : count_(pixels * runs), inner_(channels_last ? runs : pixels), channels_last_(channels_last) {}

  __host__ __device__ int64_t count() const { return count_; }
  __device__ Item operator()(int64_t index) const {
    Divisor::Result parts;
    if (count_ <= INT32_MAX) {
      parts = inner_.divide(static_cast<int>(index));
    } else {
      parts = {static_cast<int>(index / inner_.value()), static_cast<int>(index % inner_.value())};
    }
    return channels_last_ ? Item{parts.quotient, parts.remainder} : Item{parts.remainder, parts.quotient};
  }

 private:
  int64_t count_;
  Divisor inner_;
  bool channels_last_;
};

}  // namespace trtconv
