#include <cub/block/block_radix_sort.cuh>

#include "kernels/gemm/tile.cuh"
#include "kernels/row_order.h"
#include "kernels/sites.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 512, kItems = 8, kChunkBits = 12, kChunk = 1 << kChunkBits, kKeyBits = 9;
static_assert(kThreads * kItems == kChunk);

// For 27 taps, which of the nine planes through the window hold a neighbour. On a LiDAR scene that leaves a tile fewer
// taps than the mask itself does.
__device__ uint32_t key_of(uint32_t mask, int taps) {
  if (taps != 27) return (mask | mask >> 9 | mask >> 18 | mask >> 27) & 511;
  uint32_t key = 0;
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const uint32_t plane = i < 3 ? 0x1ffu << 9 * i : i < 6 ? 0x1c0e07u << 3 * (i - 3) : 0x1249249u << (i - 6);
    key = 2 * key + ((mask & plane) != 0);
  }
  return key;
}

__global__ __launch_bounds__(kThreads) void sort_chunks(const int* map, int taps, const RowCount count, int least_rows,
                                                        int* rows, uint32_t* tile_taps) {
  using Sort = cub::BlockRadixSort<uint32_t, kThreads, kItems>;
  __shared__ typename Sort::TempStorage storage;
  __shared__ uint32_t masks[kChunk], tiles[kChunk / gemm::kTileRows];
  pdl_wait();
  const int total = count(), first = blockIdx.x * kChunk, real = total - first;
  if (total < least_rows || real <= 0) return;
  if (threadIdx.x < kChunk / gemm::kTileRows) tiles[threadIdx.x] = 0;
  uint32_t keys[kItems] = {};
#pragma unroll 9
  for (int tap = 0; tap < taps; ++tap) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int row = first + min(i * kThreads + static_cast<int>(threadIdx.x), real - 1);
      keys[i] |= uint32_t{__ldg(map + (tap * count.capacity + row)) >= 0} << tap;
    }
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int item = i * kThreads + threadIdx.x;
    masks[item] = item < real ? keys[i] : 0;
    keys[i] = (item < real ? key_of(keys[i], taps) : 1 << kKeyBits) << kChunkBits | item;
  }
  __syncthreads();
  Sort(storage).SortBlockedToStriped(keys, kChunkBits, kChunkBits + kKeyBits + 1);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int place = i * kThreads + threadIdx.x, item = keys[i] % kChunk;
    if (place < real) rows[first + place] = first + item;
    uint32_t mask = masks[item];
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) mask |= __shfl_xor_sync(~0u, mask, lanes);
    if (threadIdx.x % 32 == 0) atomicOr(tiles + place / gemm::kTileRows, mask);
  }
  __syncthreads();
  if (static_cast<int>(threadIdx.x) < ceil_div(min(real, kChunk), gemm::kTileRows))
    tile_taps[first / gemm::kTileRows + threadIdx.x] = max(tiles[threadIdx.x], 1u);
}

}  // namespace

RowOrder order_rows(const Tensor& map, const Tensor& count, const Tensor& weight, Scratch& scratch,
                    cudaStream_t stream) {
  const int64_t capacity = map.size(1), taps = map.size(0), row_bytes = weight.size(2) * size_of(weight.type);
  const int tiles = static_cast<int>(ceil_div<int64_t>(capacity, gemm::kTileRows));
  const int least_rows = 2 * current_device().sm_count * gemm::kTileRows;
  Scratch needed;
  needed.take<int>(capacity), needed.take<uint32_t>(tiles);
  if (taps < 4 || taps > RowOrder::kMostTaps || row_bytes % gemm::kStepBytes != 0 || row_bytes > 1 << 16 ||
      capacity < least_rows || needed.used() > scratch.left())
    return {};
  int* rows = scratch.take<int>(capacity);
  uint32_t* tile_taps = scratch.take<uint32_t>(tiles);
  launch_kernel(sort_chunks, {block_count(capacity, kChunk), kThreads}, stream, map.as<const int>(),
                static_cast<int>(taps), RowCount(count, capacity), least_rows, rows, tile_taps);
  return {rows, tile_taps, least_rows};
}

}  // namespace trtconv
