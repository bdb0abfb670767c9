// How the Hopper loop's accumulators leave the registers: straight to the epilogue or, with split-K in
// a cluster, through their shared memory.
#pragma once

#include "kernels/gemm/results.cuh"
#include "kernels/hopper/cluster.cuh"
#include "kernels/hopper/column_order.cuh"

namespace trtconv::gemm {

// Split-K and the epilogues work on floats, so integer accumulators are converted into `spare`.
template <class Sum, int kCount>
__device__ const auto& as_floats(const Sum (&accumulators)[kCount], float (&spare)[kCount]) {
  if constexpr (std::is_same_v<Sum, float>) {
    return accumulators;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) spare[i] = static_cast<float>(accumulators[i]);
    return spare;
  }
}

// A thread's run of each of its two rows, which lie eight apart.
struct HeldRuns {
  template <int kRows>
  __device__ void operator()(const int (&rows)[kRows], AccumulatorRun (&accumulators)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows * kRunWidth; ++i) {
      const int row = i / kRunWidth, column = i % kRunWidth;
      accumulators[row][column] = (kRows == 2 ? row : rows[row] & 8) ? runs[1][column] : runs[0][column];
    }
  }

  AccumulatorRun runs[2];
};

// Calls `visit(run within the tile, held)` for this thread's run in every 32 columns.
template <int kCount, class Visit>
__device__ void for_each_held_run(const Problem& problem, const WorkTile& work, const float (&accumulators)[kCount],
                                  Visit visit) {
  const int parts = min(kCount / 16, ceil_div(problem.columns - work.first_column, 32));
#pragma unroll 1
  for (int part = 0; part < parts; ++part) {
    HeldRuns held;
    hopper::ColumnOrder(problem.columns)
        .take(reinterpret_cast<const float (&)[1][kCount]>(accumulators), part, held.runs);
    visit(4 * part + threadIdx.x % 4, held);
  }
}

__device__ inline int upper_held_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

template <class Loader, class Epilogue, int kCount>
__device__ void deliver_tile(const Loader& loader, const Epilogue& epilogue, const Problem& problem,
                             const WorkTile& work, int rows, const float (&accumulators)[kCount]) {
  const RowPair<Epilogue> pair(loader, epilogue, work, rows, upper_held_row(), upper_held_row() + 8);
  if (work.partial < 0 && problem.whole_runs && epilogue.has_cheap_activation() &&
      work.first_column + 2 * kCount <= problem.columns) {
    // The more registers the accumulators take, the fewer are left for the loads that are issued together.
    constexpr int kParts = kCount / 16, kAtOnce = kParts < 4 ? kParts : 4;
    const int channel = work.group * problem.columns + work.first_column + threadIdx.x % 4 * kRunWidth;
#pragma unroll
    for (int first = 0; first < kParts; first += kAtOnce) {
      Target targets[kAtOnce];
      AccumulatorRun values[kAtOnce][2];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        targets[i] = pair.target(epilogue, channel + 32 * (first + i));
        hopper::ColumnOrder::take_dealt(accumulators, first + i, values[i]);
      }
      epilogue.store_all(targets, values);
    }
    return;
  }
  for_each_held_run(problem, work, accumulators, [&](int run, const HeldRuns& held) {
    pair.deliver(epilogue, problem, work, run * kRunWidth, held);
  });
}

// A block's accumulators in shared memory. The halves of each run of eight lie apart, so that a warp reads without
// gaps.
template <int kColumns>
struct ClusterTile {
  static constexpr int kRowBytes = (kColumns + 16) * sizeof(float), kHalfBytes = kRowBytes / 2;
  static constexpr int kBytes = kTileRows * kRowBytes;

  __device__ static uint32_t offset(int row, int run, int half) {
    return row * kRowBytes + half * kHalfBytes + run * kVectorBytes;
  }

  // Adds up one run of some rows over the blocks that share the tile, two blocks at a time.
  template <int kRows>
  __device__ void operator()(const int (&rows)[kRows], AccumulatorRun (&totals)[kRows]) const {
    auto& all = reinterpret_cast<float (&)[kRows * kRunWidth]>(totals);
#pragma unroll
    for (float& value : all) value = 0.f;
#pragma unroll 1
    for (int rank = first_rank; rank < end_rank; rank += 2) {
      float4 parts[4 * kRows];
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i)
        parts[i] = hopper::load_from_block(rank + i / (2 * kRows), run + offset(rows[i / 2 % kRows], 0, i % 2));
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        float* four = all + i % (2 * kRows) * 4;
        four[0] += parts[i].x, four[1] += parts[i].y, four[2] += parts[i].z, four[3] += parts[i].w;
      }
    }
  }

  uint32_t run;  // Its address in row 0.
  int first_rank, end_rank;
};

__device__ inline bool adds_in_cluster(const Problem& problem, const SplitKPlan& plan) {
  return problem.cluster > 1 && plan.split_tiles > 0;
}

// For the threads that have no part in `add_in_cluster`.
__device__ inline void stand_by_in_cluster() {
#pragma unroll
  for (int barrier = 0; barrier < 2; ++barrier) hopper::arrive_in_cluster_unordered(), hopper::wait_for_cluster();
}

// Each of a tile's splits finishes its share of the rows. It adds in a fixed order, so every run gives the same bits.
template <class Loader, class Epilogue, int kCount>
__device__ void add_in_cluster(const Loader& loader, const Epilogue& epilogue, const Problem& problem, WorkTile work,
                               int rows, int splits, uint32_t memory, const float (&accumulators)[kCount]) {
  using Tile = ClusterTile<2 * kCount>;
  constexpr int kRuns = 2 * kCount / kRunWidth;
  asm volatile("bar.sync 2, %0;" ::"n"(kThreads) : "memory");  // The other warpgroup may still read `memory`.
  const auto keep = [&](int run, const HeldRuns& held) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      store_shared(memory + Tile::offset(upper_held_row() + i / 2 * 8, run, i % 2),
                   Vector<float>::from_floats(held.runs[i / 2] + i % 2 * 4).words);
    }
  };
  if (problem.whole_runs) {
#pragma unroll
    for (int part = 0; part < kCount / 16; ++part) {
      HeldRuns held;
      hopper::ColumnOrder::take_dealt(accumulators, part, held.runs);
      keep(4 * part + threadIdx.x % 4, held);
    }
  } else {
    for_each_held_run(problem, work, accumulators, keep);
  }
  hopper::arrive_in_cluster();

  const int split = work.partial & (splits - 1), first_rank = (work.partial & (problem.cluster - 1)) - split;
  const int share = kTileRows >> (__ffs(splits) - 1), run = threadIdx.x % kRuns;
  const int end = min((split + 1) * share, rows - work.first_row);
  const Tile tile = {memory + Tile::offset(0, run, 0), first_rank, first_rank + splits};
  work.partial = -1;
  int row = split * share + threadIdx.x / kRuns * 2;
  RowPair<Epilogue> pair(loader, epilogue, work, rows, row, row + 1);
  hopper::wait_for_cluster();
#pragma unroll 1
  while (row < end) {
    row += 2 * kThreads / kRuns;
    const RowPair<Epilogue> next(loader, epilogue, work, rows, row, row + 1);
    pair.deliver(epilogue, problem, work, run * kRunWidth, tile);
    pair = next;
  }
  hopper::arrive_in_cluster_unordered();  // No block may end while another reads its memory.
  hopper::wait_for_cluster();
}

}  // namespace trtconv::gemm
