// Fills a list's window with the best boxes that no round has taken yet: a radix selection, and a sort by counting.
#pragma once

#include "ops/nms/problem.cuh"

namespace trtconv::nms {

// Rises with the score. NaN is the largest, and the two zeros are equal.
__device__ inline uint32_t ordered_bits(float score) {
  const uint32_t bits = score == 0 ? 0 : __float_as_uint(score);
  return isnan(score) ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The inverse, but for the bits of no score, which give a NaN.
__device__ inline float score_of(uint32_t bits) { return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits); }

// The block's threads share the keys from `low` up to `end` whose scores pass the threshold.
template <class Body>
__device__ void for_each_key(const Problem& p, int64_t list, Key low, Key end, const Body& body) {
  constexpr int kAtOnce = 16;
  const float* scores = p.scores + list * p.rows.capacity;
  const float least = p.score_threshold ? *p.score_threshold : NAN;
  const float too_low = fmaxf(least, score_of(low >> p.index_bits));  // Most scores need no more than this.
  const int rows = p.rows();
  for (int first = threadIdx.x; first < rows; first += kAtOnce * kThreads) {
    float loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      loaded[i] = i * kThreads < rows - first ? scores[first + i * kThreads] : -INFINITY;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (loaded[i] < too_low) continue;
      const int row = first + i * kThreads;
      const Key key = Key{ordered_bits(loaded[i])} << p.index_bits | (p.index_mask() - row);
      if (row < rows && (!p.score_threshold || loaded[i] > least) && low <= key && key < end) body(key);
    }
  }
}

// A key that at least `wanted` of those below `end` reach, if there are so many, and no more than the workspace holds.
__device__ inline Key lowest_key(const Problem& p, int64_t list, Key end, int wanted) {
  constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kBinsPerThread = kBins / kThreads;
  __shared__ int bins[kBins];  // The largest digit is first.
  __shared__ BlockScan::TempStorage storage;
  __shared__ int cut_bin, keys_before_cut, keys_in_cut;
  // The range of 2^bits keys from `low` on holds the last wanted one. `above` keys are beyond it, and `inside` in it.
  Key low = 0;
  int bits = 32 + p.index_bits, above = 0, inside = p.rows();
  while (above + inside > wanted + kSpareKeys) {
    const int shift = max(bits - kDigitBits, 0);
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) bins[bin] = 0;
    __syncthreads();
    for_each_key(p, list, low, min(end, low + (Key{1} << bits)),
                 [&](Key key) { atomicAdd(&bins[kBins - 1 - static_cast<int>((key - low) >> shift)], 1); });
    __syncthreads();
    int counts[kBinsPerThread], before[kBinsPerThread], total;
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) counts[i] = bins[threadIdx.x * kBinsPerThread + i];
    BlockScan(storage).ExclusiveSum(counts, before, total);
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      if (above + before[i] < wanted && wanted <= above + before[i] + counts[i])
        cut_bin = threadIdx.x * kBinsPerThread + i, keys_before_cut = before[i], keys_in_cut = counts[i];
    }
    __syncthreads();
    if (above + total < wanted) break;
    low += static_cast<Key>(kBins - 1 - cut_bin) << shift;
    bits = shift, above += keys_before_cut, inside = keys_in_cut;
  }
  return low;
}

// By one block.
__device__ inline void select_keys(const Problem& p, int64_t list, bool is_first_round) {
  __shared__ int found;
  Progress progress = is_first_round ? Progress{~Key{0}} : p.progress[list];
  if (progress.is_done) return;
  const int wanted = min(p.window, p.most_taken - progress.taken);
  const Key low = lowest_key(p, list, progress.last_key, wanted);
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  for_each_key(p, list, low, progress.last_key, [&](Key key) { p.keys_of(list)[atomicAdd(&found, 1)] = key; });
  __syncthreads();
  if (threadIdx.x == 0) {
    progress.found = found, progress.size = min(found, wanted);
    p.progress[list] = progress;
  }
}

// By the whole grid. A key's place is the number of larger ones, and a warp counts those for a few keys at once.
__device__ inline void sort_keys(const Problem& p) {
  constexpr int kKeysPerWarp = 4;
  const int groups = ceil_div(p.most_keys(), kKeysPerWarp), lane = threadIdx.x % kTile;
  for (int64_t item = warp_in_grid(); item < int64_t{p.lists} * groups; item += gridDim.x * kWarps) {
    const int64_t list = item % p.lists;
    const int first = item / p.lists * kKeysPerWarp, found = p.progress[list].found, size = p.progress[list].size;
    if (first >= found) continue;
    const Key* keys = p.keys_of(list);
    Key own[kKeysPerWarp];
    int larger[kKeysPerWarp] = {};
#pragma unroll
    for (int i = 0; i < kKeysPerWarp; ++i) own[i] = keys[min(first + i, found - 1)];
#pragma unroll 8
    for (int other = lane; other < found; other += kTile) {
      const Key key = keys[other];
#pragma unroll
      for (int i = 0; i < kKeysPerWarp; ++i) larger[i] += key > own[i];
    }
#pragma unroll
    for (int i = 0; i < kKeysPerWarp; ++i) {
      int place = larger[i];
#pragma unroll
      for (int step = 1; step < kTile; step *= 2) place += __shfl_xor_sync(kAllLanes, place, step);
      if (lane != 0 || first + i >= found || place >= size) continue;
      p.order[list * p.window + place] = static_cast<int>(~own[i] & p.index_mask());
      p.is_covered[list * p.window + place] = false;
      if (place == size - 1) p.progress[list].last_key = own[i];
    }
  }
}

}  // namespace trtconv::nms
