#include "kernels/launching.cuh"

namespace trtconv {

void fill_ints(int* data, int64_t count, int value, cudaStream_t stream) {
  for_each(ceil_div<int64_t>(count, 4), stream, [=] __device__(int64_t quad) {
    if (4 * quad + 4 <= count) {
      reinterpret_cast<int4*>(data)[quad] = make_int4(value, value, value, value);
    } else {
      for (int64_t i = 4 * quad; i < count; ++i) data[i] = value;
    }
  });
}

}  // namespace trtconv
