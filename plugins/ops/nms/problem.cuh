// What the steps of a round share. A round takes a list's next best boxes, its window, and settles which are kept.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/sites.cuh"
#include "ops/nms/nms.h"

namespace trtconv::nms {

constexpr int kThreads = 1024, kTile = 32, kWarps = kThreads / kTile;  // A tile is the boxes of one word of bits.
constexpr int kLargestWindow = 4096;
constexpr int kSpareKeys = 512;  // The selection stops when it has at most this many more than a window.
constexpr unsigned kAllLanes = ~0u;

using BlockScan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
// A box's score, and below it its inverted index. So no two are equal, and the larger comes first.
using Key = uint64_t;

struct Progress {
  Key last_key;     // Of the last window.
  int found, size;  // The keys that this round selected, and how many of them are its window.
  int taken, kept;  // In the rounds before.
  bool is_done;
};

struct Problem {
  const float *boxes, *scores, *threshold, *score_threshold;
  const int* labels;
  RowCount rows;
  int *indices, *counts;
  int lists, classes, kind, index_bits;
  int most_taken, most_kept, window;

  int* last_round;     // The latest that some list has asked for.
  Progress* progress;  // [lists]
  Key* keys;           // [lists, most_keys()], in any order.
  int* order;          // [lists, window]: the boxes' indices, best first.
  bool* is_covered;    // [lists, window]: whether a box of an earlier round suppresses it.
  uint32_t* overlaps;  // [lists, window / kTile, window]: which boxes of a tile would suppress it, if they were kept.

  __host__ __device__ int most_keys() const { return std::min(window + kSpareKeys, rows.capacity); }
  __device__ Key* keys_of(int64_t list) const { return keys + list * most_keys(); }
  __device__ uint32_t* overlaps_of(int64_t list) const { return overlaps + list * (window / kTile) * window; }
  __device__ Key index_mask() const { return (Key{1} << index_bits) - 1; }
};

// Neighbouring numbers are on different SMs, so that a few items spread over the whole GPU.
__device__ inline int warp_in_grid() { return threadIdx.x / kTile * gridDim.x + blockIdx.x; }

}  // namespace trtconv::nms
