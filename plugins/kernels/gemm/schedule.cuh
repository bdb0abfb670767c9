// The tile scheduler, with split-K. It runs on the device too, for loaders whose row count is only known there.
#pragma once

#include "core/tensor.h"
#include "kernels/gemm/tile.cuh"

namespace trtconv::gemm {

constexpr int kMaxSplits = 32, kLargestCluster = 8;
constexpr int kMostWeights = 3;  // That the members of one launch have between them.

// Tiles that fill whole waves of blocks run whole. The rest would leave much of the GPU idle, so they use split-K.
struct SplitKPlan {
  int whole_tiles, split_tiles, splits;
  int split_steps, longer_splits;  // The first splits have one step more.

  __host__ __device__ int blocks() const { return whole_tiles + split_tiles * splits; }
};

// out[row, group, column] = sum over taps and channels of A(row, group, tap, channel) * weights[group, column, tap,
// channel]
struct Problem {
  int groups;
  int columns;  // Output channels of a group.
  int taps;
  int padded_channels;  // Input channels of a group, as the weights store them.
  KOrder k_order;
  const void* weights[kMostWeights];
  uint32_t member_weights;  // Which of those each member has, in two bits.

  bool whole_runs;  // Whether the epilogue's `store_whole` serves.

  int tile_columns;
  Divisor column_tiles, row_tile_width;  // How many tiles a row of tiles has in one group, and in all.
  int resident_blocks;                   // How many blocks the GPU runs at once.
  // The blocks of a cluster add up their splits in each other's shared memory. With 1, a second kernel does that.
  int cluster;
  float* partials;   // For the second kernel: [split block, row, column]
  int split_blocks;  // The most there may be.
  int most_splits;
  SplitKPlan known_plan;  // Of all the rows there can be.
  int stages;             // Of the portable loop.

  __device__ float* partial_tile(int index) const { return partials + int64_t{index} * kTileRows * tile_columns; }

  bool has_second_kernel() const { return cluster == 1 && most_splits > 1; }

  __host__ __device__ SplitKPlan plan_split_k(int rows) const {
    const int tiles = ceil_div<unsigned>(rows, kTileRows) * row_tile_width.value(), steps = k_order.steps();
    const int rest = static_cast<unsigned>(tiles) % resident_blocks;
    int splits = min(most_splits, static_cast<int>(static_cast<unsigned>(split_blocks) / max(rest, 1)));
    if (cluster > 1) splits = splits >= 8 ? 8 : splits >= 4 ? 4 : min(splits, 2);
    if (splits < 2 || rest == 0) return {tiles, 0, 1, steps, 0};
    const int split_steps = static_cast<unsigned>(steps) / splits;
    return {tiles - rest, rest, splits, split_steps, steps - split_steps * splits};
  }
};

struct WorkTile {
  int first_row, first_column, group, first_step, steps;
  int partial;        // Its number among the split blocks, or -1 if it has all of K.
  uint32_t taps = 0;  // A mask of those that its steps go through, or zero for all.
  int member = 0;
  uint32_t prologue_memory = 0;
};

class Schedule : public SplitKPlan {
 public:
  __device__ Schedule(const Problem& problem, const SplitKPlan& plan) : SplitKPlan(plan), problem_(problem) {}

  // Blocks that read the same rows are neighbours, so they meet in L2. So are a tile's splits, which share a cluster.
  __device__ WorkTile work(int block) const {
    if (block < whole_tiles) return whole(block);
    const int partial = block - whole_tiles;
    const int tile = __fdividef(partial + 0.5f, splits), split = partial - tile * splits;  // Exact for such small ones.
    WorkTile work = whole(whole_tiles + tile);
    work.first_step = split * split_steps + min(split, longer_splits);
    work.steps = split_steps + (split < longer_splits);
    work.partial = partial;
    return work;
  }

  __device__ WorkTile whole(int tile) const {
    const auto [row_tile, in_row] = problem_.row_tile_width.divide(tile);
    const auto [group, column_tile] = problem_.column_tiles.divide(in_row);
    return {row_tile * kTileRows, column_tile * problem_.tile_columns, group, 0, problem_.k_order.steps(), -1};
  }

 protected:
  const Problem& problem_;
};

}  // namespace trtconv::gemm
