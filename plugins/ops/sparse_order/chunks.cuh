// The order of a node without `sorts_all`: rows are sorted within chunks of 4,096, and 128 of them share a mask.
#pragma once

#include <cub/block/block_radix_sort.cuh>

#include "kernels/sites.cuh"

namespace trtconv::chunks {

constexpr int kThreads = 1024, kItems = 4, kChunkBits = 12, kChunk = 1 << kChunkBits, kKeyBits = 9;
constexpr int kTapsAtOnce = 9, kTileRows = 128;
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

// `masks` has each row's own at first.
__global__ __launch_bounds__(kThreads) void sort_chunks(int taps, const RowCount count, int* rows, uint32_t* masks) {
  using Sort = cub::BlockRadixSort<uint32_t, kThreads, kItems>;
  __shared__ typename Sort::TempStorage storage;
  __shared__ uint32_t tiles[kChunk / kTileRows];
  pdl_wait();
  const int first = blockIdx.x * kChunk, real = count() - first;
  if (real <= 0) return;
  if (threadIdx.x < kChunk / kTileRows) tiles[threadIdx.x] = 0;
  uint32_t keys[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int item = threadIdx.x * kItems + i;
    keys[i] = (item < real ? key_of(masks[first + item], taps) : 1 << kKeyBits) << kChunkBits | item;
  }
  Sort(storage).SortBlockedToStriped(keys, kChunkBits, kChunkBits + kKeyBits + 1);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int place = i * kThreads + threadIdx.x, row = first + keys[i] % kChunk;
    uint32_t mask = 0;
    if (place < real) rows[first + place] = row, mask = masks[row];
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) mask |= __shfl_xor_sync(~0u, mask, lanes);
    if (threadIdx.x % 32 == 0) atomicOr(tiles + place / kTileRows, mask);
  }
  __syncthreads();
  for (int place = threadIdx.x; place < min(real, kChunk); place += kThreads)
    masks[first + place] = tiles[place / kTileRows];
}

void order_rows(const Tensor& map, const Tensor& count, int* order, cudaStream_t stream) {
  const int taps = static_cast<int>(map.size(0)), capacity = static_cast<int>(map.size(1));
  const RowCount real(count, capacity);
  const int* entries = map.as<int>();
  int* rows = order + int64_t{taps} * capacity;
  auto* masks = reinterpret_cast<uint32_t*>(rows + capacity);
  for_each_counted(capacity, stream, real, [=] __device__(int row) {
    uint32_t mask = 0;
#pragma unroll 27
    for (int tap = 0; tap < taps; ++tap) mask |= uint32_t{__ldg(entries + (tap * capacity + row)) >= 0} << tap;
    masks[row] = mask;
  });
  launch_kernel(sort_chunks, {block_count(capacity, kChunk), kThreads}, stream, taps, real, rows, masks);
  const Divisor parts(ceil_div(taps, kTapsAtOnce));
  for_each_counted(
      int64_t{ceil_div(capacity, 32)} * 32 * parts.value(), stream,
      [=] __device__ { return ceil_div(real(), 32) * 32 * parts.value(); },
      [=] __device__(int index) {
        const Divisor::Result part = parts.divide(index / 32);
        const int place = part.quotient * 32 + index % 32, first = part.remainder * kTapsAtOnce;
        if (place >= real()) return;
        int found[kTapsAtOnce];
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i)
          found[i] = __ldg(entries + (min(first + i, taps - 1) * capacity + rows[place]));
#pragma unroll
        for (int i = 0; i < kTapsAtOnce && first + i < taps; ++i) order[(first + i) * capacity + place] = found[i];
      });
}

}  // namespace trtconv::chunks
