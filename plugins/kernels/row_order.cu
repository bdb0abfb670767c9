// A radix sort whose time follows the count, which CUB's cannot. It works inside the order's own tensor.
#include <cub/block/block_scan.cuh>

#include "kernels/any_lane.cuh"
#include "kernels/row_order.h"
#include "kernels/sites.cuh"

namespace trtconv::ordering {

constexpr int kThreads = 1024, kItems = 2, kChunk = kThreads * kItems, kWarpsOfItems = kChunk / 32;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
// Rows stay within a segment, since each block reads the histograms of all its chunks.
constexpr int kSegmentChunks = 128;
constexpr int kLeastTaps = 3;  // For room to work in.

// For 27 taps: which faces of the window hold a neighbour, and then ten of its edges' middles. On scans that leaves a
// tile fewer taps than the mask itself does.
__device__ uint32_t key_of(uint32_t mask, int taps) {
  if (taps != 27) return (mask | mask >> 16) & 0xffff;
  constexpr uint32_t kParts[] = {0x1ff,   0x1ffu << 18, 0x1c0e07, 0x1c0e07u << 6, 0x1249249, 0x1249249u << 2,
                                 1 << 1,  1 << 3,       1 << 5,   1 << 7,         1 << 9,    1 << 11,
                                 1 << 15, 1 << 17,      1 << 19,  1 << 21};
  uint32_t key = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) key = 2 * key + ((mask & kParts[i]) != 0);
  return key;
}

struct Items {
  int* rows;  // Without them, each item is in its own place.
  uint32_t* masks;
};

struct Pass {
  // Items past the count have a digit of their own.
  __device__ uint32_t digit(int place, int end) const {
    return place < end ? key_of(from.masks[place], taps) >> shift & kDigits - 1 : kDigits;
  }

  RowCount count;
  int taps, shift;
  Items from, to;
  int* histograms;  // [chunk, digit]. A single chunk needs none.
};

// With a `map` it first makes the masks.
__global__ __launch_bounds__(kThreads) void count_digits(const Pass pass, const int* map) {
  __shared__ int counts[kDigits + 1];
  pdl_wait();
  const int end = pass.count();
  for (int chunk = blockIdx.x; chunk * kChunk < end; chunk += gridDim.x) {
    if (threadIdx.x <= kDigits) counts[threadIdx.x] = 0;
    __syncthreads();
    for (int place = chunk * kChunk + threadIdx.x; place < (chunk + 1) * kChunk; place += kThreads) {
      if (map && place < end) {
        uint32_t mask = 0;
#pragma unroll
        for (int tap = 0; tap < kMostSortedTaps; ++tap)
          mask |= uint32_t{tap < pass.taps && __ldg(map + (tap * pass.count.capacity + place)) >= 0} << tap;
        pass.from.masks[place] = mask;
      }
      const uint32_t digit = pass.digit(place, end), peers = __match_any_sync(~0u, digit);
      if (threadIdx.x % 32 == __ffs(peers) - 1) atomicAdd(counts + digit, __popc(peers));
    }
    __syncthreads();
    if (threadIdx.x < kDigits && pass.histograms) pass.histograms[chunk * kDigits + threadIdx.x] = counts[threadIdx.x];
  }
}

__global__ __launch_bounds__(kThreads) void move_items(const Pass pass) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __shared__ uint16_t in_chunk[kWarpsOfItems][kDigits];  // First a warp's own items, and then those before it.
  __shared__ int in_others[kDigits], before[kDigits];
  pdl_wait();
  const int end = pass.count(), own_digit = threadIdx.x % kDigits, lane = threadIdx.x % 32;
  for (int chunk = blockIdx.x; chunk * kChunk < end; chunk += gridDim.x) {
    for (int warp = threadIdx.x / kDigits; warp < kWarpsOfItems; warp += kThreads / kDigits)
      in_chunk[warp][own_digit] = 0;
    if (threadIdx.x < kDigits) in_others[own_digit] = before[own_digit] = 0;
    __syncthreads();
    const int first = chunk / kSegmentChunks * kSegmentChunks,
              last = min(first + kSegmentChunks, ceil_div(end, kChunk));
    int others = 0, earlier = 0;
#pragma unroll 8
    for (int other = first + threadIdx.x / kDigits; other < last; other += kThreads / kDigits) {
      const int items = other != chunk ? pass.histograms[other * kDigits + own_digit] : 0;
      others += items, earlier += other < chunk ? items : 0;
    }
    atomicAdd(in_others + own_digit, others), atomicAdd(before + own_digit, earlier);

    uint32_t digits[kItems], ranks[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      digits[i] = pass.digit(chunk * kChunk + i * kThreads + threadIdx.x, end);
      const uint32_t peers = __match_any_sync(~0u, digits[i]);
      ranks[i] = __popc(peers & (1u << lane) - 1);
      if (ranks[i] == 0 && digits[i] < kDigits) in_chunk[(i * kThreads + threadIdx.x) / 32][digits[i]] = __popc(peers);
    }
    __syncthreads();
    int items = 0;
    if (threadIdx.x < kDigits) {
#pragma unroll 16
      for (auto& warp : in_chunk) {
        const int own = warp[own_digit];
        warp[own_digit] = items, items += own;
      }
      items += in_others[own_digit];
    }
    Scan(storage).ExclusiveSum(items, items);
    if (threadIdx.x < kDigits) before[own_digit] += first * kChunk + items;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int item = i * kThreads + threadIdx.x, place = chunk * kChunk + item;
      if (place >= end) continue;
      const int moved = before[digits[i]] + in_chunk[item / 32][digits[i]] + ranks[i];
      pass.to.rows[moved] = pass.from.rows ? pass.from.rows[place] : place;
      pass.to.masks[moved] = pass.from.masks[place];
    }
    __syncthreads();
  }
}

// Each row's mask says which of its entries to read, and is replaced by that of its warp.
void copy_columns(const int* map, int taps, const RowCount& count, const Items& sorted, bool is_sorted, int* order,
                  cudaStream_t stream) {
  static_assert(kMaskRows == 32);
  for_each_counted(
      int64_t{ceil_div(count.capacity, 32)} * 32, stream, [=] __device__ { return ceil_div(count(), 32) * 32; },
      [=] __device__(int place) {
        const bool real = place < count();
        const uint32_t own = real ? sorted.masks[place] : 0, mask = any_lane(own);
        if (!real) return;
        const int row = is_sorted ? sorted.rows[place] : place;
        int entries[kMostSortedTaps];
#pragma unroll
        for (int tap = 0; tap < kMostSortedTaps; ++tap)
          entries[tap] = own >> tap & 1 ? __ldg(map + (tap * count.capacity + row)) : -1;
#pragma unroll
        for (int tap = 0; tap < kMostSortedTaps; ++tap) {
          if (tap < taps) order[tap * count.capacity + place] = entries[tap];
        }
        sorted.rows[place] = row, sorted.masks[place] = mask;
      });
}

}  // namespace trtconv::ordering

void trtconv::order_rows(const Tensor& map, const Tensor& count, int* order, cudaStream_t stream) {
  using namespace ordering;
  const int taps = static_cast<int>(map.size(0)), capacity = static_cast<int>(map.size(1));
  const auto line = [&](int index) { return order + int64_t{index} * capacity; };
  const auto items = [&](int index) { return Items{line(index), reinterpret_cast<uint32_t*>(line(index + 1))}; };
  const Items spare = items(0), sorted = items(taps);
  const bool sorts = taps >= kLeastTaps, is_short = sorts && taps <= kDigitBits;
  const Grid grid = {std::min<unsigned>(block_count(capacity, kChunk), 2 * current_device().sm_count), kThreads};
  Pass pass = {{count, capacity},
               taps,
               0,
               {nullptr, (is_short ? spare : sorted).masks},
               is_short ? sorted : spare,
               sorts && capacity > kChunk ? line(2) : nullptr};
  launch_kernel(count_digits, grid, stream, pass, map.as<const int>());
  if (sorts) launch_kernel(move_items, grid, stream, pass);
  if (sorts && !is_short) {
    pass.shift = kDigitBits, pass.from = spare, pass.to = sorted;
    launch_kernel(count_digits, grid, stream, pass, nullptr);
    launch_kernel(move_items, grid, stream, pass);
  }
  copy_columns(map.as<int>(), taps, pass.count, sorted, sorts, order, stream);
}
