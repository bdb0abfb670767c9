// What both searches share, so that they give the same neighbours in the same order.
#pragma once

#include <cstdint>

namespace trtconv {

constexpr uint64_t kNone = ~uint64_t{0};

// As the reference rounds, so that ties are the same.
__device__ inline float add_square(float sum, float step) { return __fadd_rn(sum, __fmul_rn(step, step)); }

// A candidate's key orders by distance and then by index. The point itself comes first, and NaN last.
__device__ inline uint64_t key_of(float distance, int candidate, bool is_own = false) {
  const uint32_t rank = is_own ? 0 : isnan(distance) ? 0x7fffffffu : __float_as_uint(distance) + 1;
  return uint64_t{rank} << 32 | candidate;
}

// A warp's lanes hold the best keys from `least` on, in order.
struct BestKeys {
  __device__ void offer(uint64_t key) {
    unsigned better = __ballot_sync(~0u, key >= least && key < worst);
    if (!better) return;
    for (; better; better &= better - 1) {
      const uint64_t entering = __shfl_sync(~0u, key, __ffs(better) - 1), before = __shfl_up_sync(~0u, held, 1);
      if (entering < held) held = threadIdx.x % 32 > 0 && entering < before ? before : entering;
    }
    worst = __shfl_sync(~0u, held, wanted - 1);
  }

  uint64_t least;
  int wanted;
  uint64_t held = kNone, worst = kNone;
};

// `search(best)` offers the candidates. For a k above 32, each further search finds the 32 after those.
template <class Search>
__device__ void write_nearest(int k, int* neighbours, int64_t pitch, Search search) {
  uint64_t least = 0;
  for (int done = 0; done < k; done += 32) {
    BestKeys best = {least, min(k - done, 32)};
    search(best);
    const int lane = threadIdx.x % 32;
    if (lane < best.wanted) neighbours[(done + lane) * pitch] = static_cast<int>(best.held);  // kNone is -1.
    least = best.worst == kNone ? kNone : best.worst + 1;
  }
}

}  // namespace trtconv
