// How a GEMM is cut into blocks of work. It runs on the device too, for loaders whose row count is only known there.
#pragma once

#include "core/tensor.h"
#include "kernels/gemm/tile.cuh"

namespace trtconv::gemm {

constexpr int kMaxSplits = 32;

// out[row, group, column] = sum over taps and channels of A(row, group, tap, channel) * weights[group, column, tap,
// channel]
struct Problem {
  int groups;
  int columns;  // Output channels of a group.
  int taps;
  int padded_channels;  // Input channels of a group, as the weights store them.
  DepthOrder depth;
  const void* weights;

  int tile_columns;
  int resident_blocks;  // How many blocks the GPU runs at once.
  float* partial_sums;  // [split block, row, column]
  int partial_tiles;    // How many fit there.
  int least_steps;      // Of a split.
  int least_saving;     // A split that saves fewer steps does not pay for adding the sums up.
  int forced_splits;    // Zero leaves it to the rule.

  __device__ float* partial_tile(int index) const { return partial_sums + int64_t{index} * kTileRows * tile_columns; }
};

struct Work {
  int first_row, first_column, group, first_step, steps;
  int partial;  // Which tile of partial sums it writes, or -1 if it has all of K.
};

// Tiles that fill whole waves of blocks run whole. The rest would leave much of the GPU idle, so they are split over K.
class Schedule {
 public:
  __host__ __device__ Schedule(const Problem& problem, int rows)
      : tile_columns_(problem.tile_columns),
        column_tiles_(ceil_div(problem.columns, problem.tile_columns)),
        groups_(problem.groups),
        steps_(problem.depth.steps()) {
    const int tiles = ceil_div(rows, kTileRows) * column_tiles_ * groups_;
    const int rest = max(tiles % problem.resident_blocks, 1);
    const int wanted = problem.forced_splits ? problem.forced_splits
                                             : min(problem.resident_blocks / rest, steps_ / problem.least_steps);
    split_steps_ = ceil_div(steps_, max(1, min(min(wanted, kMaxSplits), problem.partial_tiles / rest)));
    if (!problem.forced_splits && steps_ - split_steps_ < problem.least_saving) split_steps_ = steps_;
    splits_ = ceil_div(steps_, split_steps_);
    split_tiles_ = splits_ > 1 ? tiles % problem.resident_blocks : 0;
    whole_tiles_ = tiles - split_tiles_;
  }

  __host__ __device__ int whole_tiles() const { return whole_tiles_; }
  __host__ __device__ int split_tiles() const { return split_tiles_; }
  __host__ __device__ int splits() const { return splits_; }
  __host__ __device__ int split_steps() const { return split_steps_; }
  __host__ __device__ int blocks() const { return whole_tiles_ + split_tiles_ * splits_; }

  // Blocks that read the same rows are neighbours, so they meet in L2.
  __device__ Work work(int block) const {
    Work work = {0, 0, 0, 0, steps_, -1};
    int tile = block;
    if (block >= whole_tiles_) {
      work.partial = block - whole_tiles_;
      work.first_step = work.partial / split_tiles_ * split_steps_;
      work.steps = min(split_steps_, steps_ - work.first_step);
      tile = whole_tiles_ + work.partial % split_tiles_;
    }
    if (column_tiles_ * groups_ > 1) {
      work.first_column = tile % column_tiles_ * tile_columns_;
      work.group = tile / column_tiles_ % groups_;
      tile /= column_tiles_ * groups_;
    }
    work.first_row = tile * kTileRows;
    return work;
  }

 private:
  int tile_columns_, column_tiles_, groups_, steps_, whole_tiles_, split_tiles_, split_steps_, splits_;
};

}  // namespace trtconv::gemm
