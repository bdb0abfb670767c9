// How a GEMM is cut into blocks of work. It runs on the device too, for loaders whose row count is only known there.
#pragma once

#include "core/tensor.h"
#include "kernels/gemm/tile.cuh"

namespace trtconv::gemm {

constexpr int kMaxSplits = 32;

// out[row, group, column] = sum over taps and channels of A(row, group, tap, channel) * weights[group, column, tap, channel]
struct Problem {
  int groups;
  int columns;  // Output channels of a group.
  int taps;
  int padded_channels;  // Input channels of a group, as the weights store them.
  DepthOrder depth;
  const void* weights;

  float* partial_sums;  // [split, row, group, column padded to 8]
  int64_t partial_capacity;
  int resident_blocks;  // How many blocks the GPU runs at once.
  int least_steps;      // A split with fewer steps costs more than it saves.
  int forced_splits;    // Zero leaves it to the rule.

  __host__ __device__ int runs_per_group() const { return ceil_div(columns, kChannelAlignment); }
  __host__ __device__ int64_t partial_pitch() const { return int64_t{groups} * runs_per_group() * kChannelAlignment; }
};

struct Work {
  int first_row, first_column, group, split, first_step, steps;
};

class Schedule {
 public:
  __host__ __device__ Schedule(const Problem& problem, int rows, int tile_columns)
      : tile_columns_(tile_columns),
        column_tiles_(ceil_div(problem.columns, tile_columns)),
        groups_(problem.groups),
        steps_(problem.depth.steps()) {
    tiles_ = ceil_div(rows, kTileRows) * column_tiles_ * groups_;
    int splits = problem.forced_splits;
    if (splits == 0 && tiles_ > 0) splits = min(problem.resident_blocks / tiles_, steps_ / problem.least_steps);
    splits = min(splits, kMaxSplits);
    while (splits > 1 && splits * problem.partial_pitch() * rows > problem.partial_capacity) --splits;
    split_steps_ = ceil_div(steps_, max(splits, 1));
    splits_ = ceil_div(steps_, split_steps_);
  }

  __host__ __device__ int splits() const { return splits_; }
  __host__ __device__ int blocks() const { return tiles_ * splits_; }

  // Blocks that read the same rows are neighbours, so they meet in L2.
  __device__ Work work(int block) const {
    const int split = block / tiles_, tile = block % tiles_;
    const int column_tile = tile % column_tiles_, group = tile / column_tiles_ % groups_;
    const int row_tile = tile / column_tiles_ / groups_;
    const int first_step = split * split_steps_;
    return {row_tile * kTileRows, column_tile * tile_columns_, group, split, first_step,
            min(split_steps_, steps_ - first_step)};
  }

 private:
  int tile_columns_, column_tiles_, groups_, steps_, tiles_, split_steps_, splits_;
};

}  // namespace trtconv::gemm
