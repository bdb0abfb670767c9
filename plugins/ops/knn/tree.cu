// Exact nearest neighbours in a tree of bounding boxes over the points in Morton order. Each node has 32 children, one
// for each lane of the warp that searches for a point.
#include "kernels/launching.cuh"
#include "kernels/sorting.h"
#include "ops/knn/candidates.cuh"
#include "ops/knn/tree.h"

namespace trtconv {
namespace {

constexpr int kThreads = 128, kMostLevels = 6, kAxisBits = 20;

struct alignas(16) Point {
  float at[kMostTreeAxes];
  int index;
};

// `low.index` is the least of its points'.
struct Box {
  Point low, high;
};

// Level 0 is the points. Each array has all clouds, one after the other.
struct Tree {
  Tree(Scratch& scratch, const Tensor& positions) {
    const int64_t clouds = positions.size(0);
    counts[0] = positions.size(2), points = scratch.take<Point>(clouds * counts[0]);
    for (int level = 1; level <= kMostLevels; ++level) {
      counts[level] = ceil_div<int64_t>(counts[level - 1], 32),
      boxes[level] = scratch.take<Box>(clouds * counts[level]);
      if (counts[level - 1] > 32) levels = level;
    }
    bounds = scratch.take<int>(clouds * 2 * kMostTreeAxes);
  }

  Point* points;
  Box* boxes[kMostLevels + 1];
  int counts[kMostLevels + 1], levels = 0;
  int* bounds;  // Of each cloud's finite coordinates: the greatest, and the greatest negated one.
};

// Floats and these integers have the same order. It is its own inverse.
__device__ int ordered(int bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

template <class T, class Combine>
__device__ T over_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}
__device__ float warp_min(float value) {
  return over_warp(value, [](float a, float b) { return fminf(a, b); });
}
__device__ uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0u, value);
#else
  return over_warp(value, [](uint32_t a, uint32_t b) { return min(a, b); });
#endif
}

__device__ int64_t warp_number() { return (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32; }

// A warp takes up to 1,024 coordinates on one axis of one cloud.
__global__ __launch_bounds__(kThreads) void find_bounds(const float* positions, int* bounds, int64_t lines, int size) {
  pdl_wait();
  const int64_t parts = ceil_div<int64_t>(size, 1024), line = warp_number() / parts,
                first = warp_number() % parts * 1024;
  if (line >= lines) return;
  float least = INFINITY, negated = INFINITY;
  for (int64_t point = first + threadIdx.x % 32; point < min(first + 1024, int64_t{size}); point += 32) {
    const float value = positions[line * size + point];
    if (isfinite(value)) least = fminf(least, value), negated = fminf(negated, -value);
  }
  least = warp_min(least), negated = warp_min(negated);
  if (threadIdx.x % 32 < 2)
    atomicMax(bounds + 2 * line + threadIdx.x % 32, ordered(__float_as_int(threadIdx.x % 32 ? -least : -negated)));
}

// The cells are cubes, however flat the cloud is.
__device__ uint64_t morton_code(const float* point, int64_t pitch, const int* bounds, int axes) {
  const auto bound = [&](int index) { return __int_as_float(ordered(bounds[index])); };
  float extent = 0.f;
  for (int axis = 0; axis < axes; ++axis) extent = fmaxf(extent, bound(2 * axis) + bound(2 * axis + 1));
  uint64_t code = 0;
  for (int axis = 0; axis < axes; ++axis) {
    const uint32_t cell = __saturatef((point[axis * pitch] + bound(2 * axis + 1)) / extent) * ((1 << kAxisBits) - 1);
#pragma unroll
    for (int bit = 0; bit < kAxisBits; ++bit) code |= uint64_t{cell >> bit & 1} << (bit * kMostTreeAxes + axis);
  }
  return code;
}

__global__ __launch_bounds__(kThreads) void enclose(const __grid_constant__ Tree tree, int level, int64_t nodes) {
  pdl_wait();
  const int64_t node = warp_number(), below = tree.counts[level - 1];
  if (node >= nodes) return;
  const int64_t child =
      node / tree.counts[level] * below + min(node % tree.counts[level] * 32 + threadIdx.x % 32, below - 1);
  Box box = level > 1 ? tree.boxes[level - 1][child] : Box{tree.points[child], tree.points[child]};
  for (int axis = 0; axis < kMostTreeAxes; ++axis)
    box.low.at[axis] = warp_min(box.low.at[axis]), box.high.at[axis] = -warp_min(-box.high.at[axis]);
  box.low.index = warp_min(static_cast<uint32_t>(box.low.index));
  if (threadIdx.x % 32 == 0) tree.boxes[level][node] = box;
}

struct Search {
  // Goes through the children at `kLevel` of a node, the nearest first, while they may hold a better point.
  template <int kLevel>
  __device__ void visit(int node, BestKeys& best) const {
    const int child = node * 32 + threadIdx.x % 32;
    const bool exists = child < tree.counts[kLevel];
    const int64_t index = cloud * tree.counts[kLevel] + child;
    uint64_t key = kNone;
    float distance = 0.f;
    if constexpr (kLevel == 0) {
      if (exists) {
        const Point other = tree.points[index];
        for (int axis = 0; axis < kMostTreeAxes; ++axis) distance = add_square(distance, other.at[axis] - own.at[axis]);
        key = key_of(distance, other.index, child == place);
      }
      best.offer(key);
    } else {
      if (child == place >> 5 * kLevel) {
        key = 0;
      } else if (exists) {  // Rounding is monotonic, so no point in the box has a smaller key.
        const Box box = tree.boxes[kLevel][index];
        for (int axis = 0; axis < kMostTreeAxes; ++axis)
          distance = add_square(distance,
                                fmaxf(fmaxf(box.low.at[axis] - own.at[axis], own.at[axis] - box.high.at[axis]), 0.f));
        key = key_of(distance, box.low.index);
      }
      while (true) {
        const uint32_t rank = key < best.worst ? key >> 32 : ~0u, nearest = warp_min(rank);
        if (nearest == ~0u) break;
        const int lane = __ffs(__ballot_sync(~0u, rank == nearest)) - 1;
        if (threadIdx.x % 32 == lane) key = kNone;
        visit<kLevel - 1>(node * 32 + lane, best);
      }
    }
  }

  const Tree& tree;
  int64_t cloud;
  int place;
  Point own;
};

// A level above `tree.levels` has one node, which holds the point itself, so its box is never read.
__global__ __launch_bounds__(kThreads) void search(const __grid_constant__ Tree tree, int* neighbours, int rows,
                                                   Divisor points, int k) {
  pdl_wait();
  if (warp_number() >= rows) return;
  const auto [cloud, place] = points.divide(static_cast<int>(warp_number()));
  const Search from = {tree, cloud, place, tree.points[warp_number()]};
  write_nearest(k, neighbours + int64_t{cloud} * k * points.value() + from.own.index, points.value(),
                [&](BestKeys& best) { from.visit<kMostLevels>(0, best); });
}

}  // namespace

size_t knn_tree_bytes(const Tensor& positions) {
  Scratch scratch;
  const Tree tree(scratch, positions);
  const PairSorter sorter(scratch, positions.size(0) * positions.size(2));
  return scratch.used();
}

void search_knn_tree(const Call& call, int k) {
  const Tensor& input = call.inputs[0];
  const int64_t clouds = input.size(0), size = input.size(2), rows = clouds * size;
  const int axes = input.size(1);
  const float* positions = input.as<float>();
  const Divisor points(size);
  const auto warps = [](int64_t count) { return Grid{block_count(count, kThreads / 32), kThreads}; };
  Scratch scratch(call);
  const Tree tree(scratch, input);
  PairSorter sorter(scratch, rows);

  fill_ints(tree.bounds, clouds * 2 * axes, INT32_MIN, call.stream);
  launch_kernel(find_bounds, warps(clouds * axes * ceil_div<int64_t>(size, 1024)), call.stream, positions, tree.bounds,
                clouds * axes, static_cast<int>(size));
  // Stable sorts by the code's lower half, by its upper half, and by the cloud.
  constexpr uint32_t kHalfBits = kAxisBits * kMostTreeAxes / 2, kHalf = (1 << kHalfBits) - 1;
  for (int pass = 0; pass < 2 + (clouds > 1); ++pass) {
    uint32_t* keys = sorter.keys;
    int* order = sorter.values;
    const int* bounds = tree.bounds;
    for_each(rows, call.stream, [=] __device__(int64_t index) {
      if (pass == 0) order[index] = index;
      const auto [cloud, point] = points.divide(order[index]);
      const int64_t line = int64_t{cloud} * axes;
      keys[index] =
          pass == 2
              ? cloud
              : morton_code(positions + line * size + point, size, bounds + 2 * line, axes) >> pass * kHalfBits & kHalf;
    });
    sorter.sort(pass == 2 ? clouds - 1 : kHalf, call.stream);
  }
  const int* order = sorter.values;
  Point* sorted = tree.points;
  for_each(rows, call.stream, [=] __device__(int64_t index) {
    const auto [cloud, number] = points.divide(order[index]);
    Point point = {{}, number};
#pragma unroll
    for (int axis = 0; axis < kMostTreeAxes; ++axis)
      point.at[axis] = axis < axes ? positions[(int64_t{cloud} * axes + axis) * size + number] : 0.f;
    sorted[index] = point;
  });
  for (int level = 1; level <= tree.levels; ++level)
    launch_kernel(enclose, warps(clouds * tree.counts[level]), call.stream, tree, level, clouds * tree.counts[level]);
  launch_kernel(search, warps(rows), call.stream, tree, call.outputs[0].as<int>(), static_cast<int>(rows), points, k);
}

}  // namespace trtconv
