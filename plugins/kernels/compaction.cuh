// Stable selection: gives each item its rank among those selected, or among the rest.
//
// CUB's device-wide selection needs a GPU to size its workspace, which TensorRT-RTX builds without. This is its
// block-wide scan in one launch for few items, and in two for many.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/launching.cuh"
#include "kernels/workspace.h"

namespace trtconv {
namespace compaction {

constexpr int kThreads = 512, kItemsPerThread = 4, kChunk = kThreads * kItemsPerThread;
// Up to here, each block counts the items before its own, which is quicker than a launch that does it once.
constexpr int kFewItems = 10 * kChunk;

// Right in the first thread alone. A thread waits once for `kAtOnce` values.
template <int kAtOnce, class Value>
__device__ int block_sum(int first, int end, Value value) {
  using Reduce = cub::BlockReduce<int, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  int sum = 0;
#pragma unroll 1
  for (int item = first + threadIdx.x; item < end; item += kAtOnce * kThreads) {
    int values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = value(item + min(i * kThreads, end - 1 - item));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sum += i * kThreads < end - item ? values[i] : 0;
  }
  return Reduce(storage).Sum(sum);
}

template <class Weight>
__global__ __launch_bounds__(kThreads) void count_chunks(int items, const Weight weight, int* counts) {
  pdl_wait();
  const int sum = block_sum<kItemsPerThread>(blockIdx.x * kChunk, min(items, (blockIdx.x + 1) * kChunk), weight);
  if (threadIdx.x == 0) counts[blockIdx.x] = sum;
}

template <class Weight, class Place, class Finish>
__global__ __launch_bounds__(kThreads) void rank_items(int items, const Weight weight, const int* counts,
                                                       const Place place, const Finish finish) {
  pdl_wait();
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __shared__ int before;
  const int first = blockIdx.x * kChunk + threadIdx.x * kItemsPerThread;
  int weights[kItemsPerThread], ranks[kItemsPerThread], total;
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) weights[i] = first + i < items ? weight(first + i) : 0;
  const int sum = counts            ? block_sum<1>(0, blockIdx.x, [&](int chunk) { return counts[chunk]; })
                  : blockIdx.x <= 2 ? block_sum<2 * kItemsPerThread>(0, blockIdx.x * kChunk, weight)
                                    : block_sum<(kFewItems - kChunk) / kThreads>(0, blockIdx.x * kChunk, weight);
  if (threadIdx.x == 0) before = sum;
  Scan(storage).ExclusiveSum(weights, ranks, total);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    if (first + i < items) place(first + i, weights[i], before + ranks[i]);
  }
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) finish(before + total);
}

}  // namespace compaction

// `weight(item)` is how many places an item takes. Calls `place(item, weight, places before it)` for every item, and
// `finish(all places)` once. `counts` holds `compaction_counts(items)`.
template <class Weight, class Place, class Finish>
void compact(int64_t items, int* counts, cudaStream_t stream, const Weight& weight, const Place& place,
             const Finish& finish) {
  using namespace compaction;
  require(items < INT32_MAX - kChunk, "there are too many items to list");
  const Grid grid = {std::max(block_count(items, kChunk), 1u), kThreads};
  if (items > kFewItems) launch_kernel(count_chunks<Weight>, grid, stream, static_cast<int>(items), weight, counts);
  launch_kernel(rank_items<Weight, Place, Finish>, grid, stream, static_cast<int>(items), weight,
                items > kFewItems ? counts : nullptr, place, finish);
}

inline int64_t compaction_counts(int64_t items) { return items / compaction::kChunk + 1; }

}  // namespace trtconv
