// A stable sort of values by their keys, inside a workspace.
#pragma once

#include "kernels/workspace.h"

namespace trtconv {

class PairSorter {
 public:
  PairSorter(Scratch& scratch, int64_t count);

  // No key is above `largest`. Afterwards `keys` and `values` point at the sorted pairs.
  void sort(uint32_t largest, cudaStream_t stream);

  uint32_t* keys;
  int* values;

 private:
  uint32_t* other_keys_;
  int* other_values_;
  int count_;
  size_t storage_bytes_;
  char* storage_;
};

}  // namespace trtconv
