#include <cub/device/device_radix_sort.cuh>

#include "kernels/sorting.h"

namespace trtconv {

// CUB needs a GPU to say how much storage it wants, and TensorRT-RTX builds without one. This is ample for a sort
// between two buffers, and CUB checks it.
PairSorter::PairSorter(Scratch& scratch, int64_t count)
    : keys(scratch.take<uint32_t>(count)),
      values(scratch.take<int>(count)),
      other_keys_(scratch.take<uint32_t>(count)),
      other_values_(scratch.take<int>(count)),
      count_(static_cast<int>(count)),
      storage_bytes_(2 * count + (4 << 20)),
      storage_(scratch.take<char>(storage_bytes_)) {
  require(count < INT32_MAX, "there are too many items to sort");
}

void PairSorter::sort(uint32_t largest, cudaStream_t stream) {
  cub::DoubleBuffer<uint32_t> both_keys(keys, other_keys_);
  cub::DoubleBuffer<int> both_values(values, other_values_);
  const int bits = 32 - __builtin_clz(largest | 1);
  check_cuda(cub::DeviceRadixSort::SortPairs(storage_, storage_bytes_, both_keys, both_values, count_, 0, bits, stream),
             "sort");
  keys = both_keys.Current(), values = both_values.Current();
  other_keys_ = both_keys.Alternate(), other_values_ = both_values.Alternate();
}

}  // namespace trtconv
