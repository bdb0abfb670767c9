// Groups of items with equal keys, which a stable sort has brought together.
#pragma once

#include "kernels/compaction.cuh"
#include "kernels/sorting.h"

namespace trtconv {

struct GroupBuffers {
  GroupBuffers(Scratch& scratch, int64_t items)
      : sorter(scratch, items), starts(scratch.take<int>(items)), counts(scratch.take<int>(compaction_counts(items))) {}

  PairSorter sorter;
  int *starts, *counts;  // Where each group begins, and what `compact` needs.
};

// The first of the sorted keys from `first` to `end` that is not below `key`, or `end`.
__device__ inline int lower_bound(const uint32_t* keys, int first, int end, uint32_t key) {
  while (first < end) {
    const int middle = first + (end - first) / 2;
    keys[middle] < key ? first = middle + 1 : end = middle;
  }
  return first;
}

}  // namespace trtconv
