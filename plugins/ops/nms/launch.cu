// One cooperative kernel, which repeats a round until every list is done. So the workspace and the launches do not grow
// with the boxes, and a list that has its `post_max` boxes costs no more.
#include <cooperative_groups.h>

#include "ops/nms/boxes.cuh"
#include "ops/nms/ranking.cuh"

namespace trtconv::nms {
namespace {

constexpr size_t kUsualWorkspace = size_t{32} << 20;  // Many lists take smaller windows to stay within it.

template <class T>
__device__ T from_lane(const T& value, int lane) {
  return cub::ShuffleIndex<kTile>(value, lane, kAllLanes);
}

// A lane's box of a tile. Past the end of the tile's list it has bounds that touch none.
template <class Box>
struct Candidate {
  __device__ Candidate(const Problem& p, int64_t list, const int* indices, int tile, int size, float threshold) {
    const int place = tile * kTile + threadIdx.x % kTile;
    const int64_t row = list / p.classes * p.rows.capacity + indices[min(place, size - 1)];
    box = Box::from(p.boxes + row * Box::kColumns);
    label = p.labels ? p.labels[row] : 0;
    bounds = box.bounds(threshold);
    if (place >= size) bounds.x = NAN;
  }

  // Which of the `allowed` lanes' `earlier` boxes would suppress this one. Few pairs need more than their bounds.
  __device__ uint32_t suppressors(const Candidate& earlier, uint32_t allowed, float threshold) const {
    uint32_t near = 0, found = 0;
#pragma unroll
    for (int lane = 0; lane < kTile; ++lane) {
      const float4 other = from_lane(earlier.bounds, lane);
      if (other.x <= bounds.z && bounds.x <= other.z && other.y <= bounds.w && bounds.y <= other.w) near |= 1u << lane;
    }
    for (near &= allowed; __any_sync(kAllLanes, near); near &= near - 1) {
      const int lane = near ? __ffs(near) - 1 : 0;
      const Box other = from_lane(earlier.box, lane);
      const bool is_alike = from_lane(earlier.label, lane) == label;
      if (near && is_alike && other.suppresses(box, threshold)) found |= 1u << lane;
    }
    return found;
  }

  Box box;
  float4 bounds;
  int label;
};

// By the whole grid. A few warps share the comparisons of one tile with the tiles before it and with the kept boxes.
template <class Box>
__device__ void compare_boxes(const Problem& p) {
  const int tiles = p.window / kTile, warps = gridDim.x * kWarps, lane = threadIdx.x % kTile;
  const int64_t all_tiles = int64_t{p.lists} * tiles;
  const int shares = static_cast<int>(ceil_div<int64_t>(2 * warps, all_tiles));
  const float threshold = *p.threshold;
  for (int64_t item = warp_in_grid(); item < all_tiles * shares; item += warps) {
    const int64_t list = item % p.lists;
    const int rest = item / p.lists, share = rest % shares, tile = rest / shares;
    const int size = p.progress[list].size, kept = p.progress[list].kept;
    const int end = tile + 1 + ceil_div(kept, kTile), place = tile * kTile + lane;
    if (tile * kTile >= size || share >= end) continue;
    const int* order = p.order + list * p.window;
    const Candidate<Box> own(p, list, order, tile, size, threshold);
    for (int other = share; other < end; other += shares) {
      const bool is_kept = other > tile;
      const Candidate<Box> earlier(p, list, is_kept ? p.indices + list * p.most_kept : order,
                                   is_kept ? other - tile - 1 : other, is_kept ? kept : size, threshold);
      const uint32_t found = own.suppressors(earlier, other == tile ? (1u << lane) - 1 : kAllLanes, threshold);
      if (!is_kept) {
        p.overlaps_of(list)[other * p.window + place] = found;
      } else if (found) {
        p.is_covered[list * p.window + place] = true;
      }
    }
  }
}

// By one block, whose threads each have a box, and `kept_bits` of the tiles before theirs. A box is kept unless a kept
// one suppresses it. Each turn settles at least one more link of every chain, and one that changes nothing ends it.
__device__ bool is_kept(const Problem& p, int64_t list, int first_tile, int size, uint32_t* kept_bits) {
  const int place = first_tile * kTile + threadIdx.x, warp = threadIdx.x / kTile;
  const uint32_t* overlaps = p.overlaps_of(list) + place;
  uint32_t lost = place >= size || p.is_covered[list * p.window + place];
  if (!lost) {
#pragma unroll 16
    for (int tile = 0; tile < first_tile; ++tile) lost |= overlaps[tile * p.window] & kept_bits[tile];
  }
  uint32_t rivals[kWarps];
#pragma unroll
  for (int i = 0; i < kWarps; ++i) rivals[i] = !lost && i <= warp ? overlaps[(first_tile + i) * p.window] : 0;
  bool keeps = !lost, before;
  do {
    const uint32_t word = __ballot_sync(kAllLanes, before = keeps);
    if (threadIdx.x % kTile == 0) kept_bits[first_tile + warp] = word;
    __syncthreads();
    uint32_t suppressors = lost;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) suppressors |= rivals[i] & kept_bits[first_tile + i];
    keeps = !suppressors;
  } while (__syncthreads_or(keeps != before));
  return keeps;
}

// By one block. Adds the window's kept boxes to the output, and ends the list or asks for another round.
__device__ void keep_boxes(const Problem& p, int64_t list, int round) {
  __shared__ __align__(16) uint32_t kept_bits[kLargestWindow / kTile];
  __shared__ BlockScan::TempStorage storage;
  if (p.progress[list].is_done) return;
  const int size = p.progress[list].size, taken = p.progress[list].taken + size;
  int kept = p.progress[list].kept;
  int* indices = p.indices + list * p.most_kept;
  for (int first = 0; first < size && kept < p.most_kept; first += kThreads) {
    const bool keeps = is_kept(p, list, first / kThreads * kWarps, size, kept_bits);
    int before, total;
    BlockScan(storage).ExclusiveSum(keeps, before, total);
    if (keeps && kept + before < p.most_kept) indices[kept + before] = p.order[list * p.window + first + threadIdx.x];
    kept = min(kept + total, p.most_kept);
  }
  const bool is_done = size < p.window || taken == p.most_taken || kept == p.most_kept;
  for (int place = kept + threadIdx.x; is_done && place < p.most_kept; place += kThreads) indices[place] = -1;
  __syncthreads();
  if (threadIdx.x == 0) {
    p.progress[list] = {p.progress[list].last_key, 0, 0, taken, kept, is_done};
    p.counts[list] = kept;
    if (!is_done) *p.last_round = round + 1;
  }
}

__global__ __launch_bounds__(kThreads, 1) void suppress_in_rounds(const __grid_constant__ Problem p) {
  pdl_wait();
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  if (grid.thread_rank() == 0) *p.last_round = 0;
  for (int round = 0; round == 0 || round == *p.last_round; ++round) {
    for (int64_t list = blockIdx.x; list < p.lists; list += gridDim.x) select_keys(p, list, round == 0);
    grid.sync();
    sort_keys(p);
    grid.sync();
    switch (p.kind) {
      case kCentre: compare_boxes<Centre>(p); break;
      case kUpright: compare_boxes<Upright>(p); break;
      default: compare_boxes<Rotated>(p);
    }
    grid.sync();
    for (int64_t list = blockIdx.x; list < p.lists; list += gridDim.x) keep_boxes(p, list, round);
    if (p.most_taken <= p.window) return;
    grid.sync();
  }
}

// With the largest window that is of use, and no workspace yet.
Problem problem_of(const Call& call, const Limits& limits) {
  const Tensors& in = call.inputs;
  const int rows = static_cast<int>(in[kBoxes].size(1));
  Problem p = {in[kBoxes].as<float>(),           in[kScores].as<float>(),        in[kThreshold].as<float>(),
               in[kScoreThreshold].as<float>(),  in[kLabels].as<int>(),          RowCount(in[kCount], rows),
               call.outputs[kIndices].as<int>(), call.outputs[kCounts].as<int>()};
  p.classes = static_cast<int>(in[kScores].size(1));
  p.lists = static_cast<int>(call.outputs[kCounts].volume());
  p.kind = static_cast<int>(in[kBoxes].size(2));
  p.index_bits = 32 - __builtin_clz(rows | 1);
  p.most_taken = limits.pre_max ? std::min(limits.pre_max, rows) : rows;
  p.most_kept = static_cast<int>(call.outputs[kIndices].size(2));
  // Detectors seldom suppress more than seven boxes for each that they keep.
  const int likely = limits.post_max ? std::max(8 * limits.post_max, 512) : kLargestWindow;
  p.window = ceil_div(std::clamp(std::min(p.most_taken, likely), 1, kLargestWindow), kTile) * kTile;
  return p;
}

size_t take_workspace(Problem& p, Scratch scratch = {}) {
  const int64_t lists = p.lists, places = lists * p.window;
  p.last_round = scratch.take<int>(1);
  p.progress = scratch.take<Progress>(lists);
  p.keys = scratch.take<Key>(lists * p.most_keys());
  p.order = scratch.take<int>(places);
  p.is_covered = scratch.take<bool>(places);
  p.overlaps = scratch.take<uint32_t>(places * (p.window / kTile));
  return scratch.used();
}

}  // namespace

size_t workspace_bytes(const Call& call, const Limits& limits) {
  Problem p = problem_of(call, limits);
  const size_t most = take_workspace(p);
  p.window = std::min(p.window, 4 * kTile);
  return std::clamp(kUsualWorkspace, take_workspace(p), most);
}

void launch(const Call& call, const Limits& limits) {
  Problem p = problem_of(call, limits);
  while (p.window > kTile && take_workspace(p) > call.workspace_bytes) p.window -= kTile;
  take_workspace(p, Scratch(call));
  const int64_t blocks = std::min<int64_t>(int64_t{p.lists} * (p.window / kTile), current_device().sm_count);
  cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  const cudaLaunchConfig_t config = {static_cast<unsigned>(blocks), kThreads, 0, call.stream, &cooperative, 1};
  check_cuda(cudaLaunchKernelEx(&config, suppress_in_rounds, p), "launch a kernel (was trtconv built for this GPU?)");
}

}  // namespace trtconv::nms
