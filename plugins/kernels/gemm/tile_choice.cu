#include <algorithm>
#include <limits>

#include "kernels/device.h"
#include "kernels/gemm/tile_choice.h"
#include "kernels/hopper/occupancy.h"

namespace trtconv::gemm {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

size_t tile_bytes(int columns) { return size_t{kTileRows} * columns * sizeof(float); }

// The constants were fitted on an H200. A step is bound by shared memory, through which both operands pass.
double cycles(const Problem& problem, const TileOptions& options, int rows) {
  const SplitKPlan plan = problem.plan_split_k(rows);
  const int columns = problem.tile_columns, steps = problem.k_order.steps();
  const double sharing = columns <= options.widest_sharing ? 2 : 1;
  const double step = sharing * (options.loader_cycles + 3.5 * columns);
  const double tile = sharing * (700 + options.loader_cycles + 20 * columns);
  double total = 4700 + ceil_div(plan.whole_tiles, problem.resident_blocks) * (steps * step + tile);
  if (options.prologue_cycles > 0) {
    if (plan.blocks() > problem.resident_blocks || (plan.split_tiles > 0 && problem.cluster == 1)) return kNever;
    total += 1. * options.prologue_cycles / plan.splits + (plan.split_tiles > 0 ? 1500 : 0);
  }
  if (options.rows_vary && problem.has_second_kernel()) total += plan.split_tiles ? 2100 : 5300;
  if (plan.split_tiles == 0) return total;
  total += ceil_div(steps, plan.splits) * step + tile;
  if (problem.cluster > 1) return total + 1000 + 15 * columns + 450 * plan.splits;
  if (!problem.whole_runs) total += 4000;
  return total + 4400 + plan.splits * (100 + plan.split_tiles * tile_bytes(columns) / 950.);
}

// Where the rows vary, a product, so that each share counts by how much slower it gets.
double cost(const Problem& problem, const TileOptions& options) {
  double product = cycles(problem, options, options.rows);
  if (options.rows_vary) {
    for (int part : {3, 6, 12, 24}) product *= cycles(problem, options, ceil_div(options.rows, part));
  }
  return product;
}

}  // namespace

double choose_tile(Problem& problem, const TileOptions& options) {
  const int sm_count = current_device().sm_count, forced = options.tactic.splits;
  Problem trial = problem;
  double least = kNever;
  const auto consider = [&](int cluster, int resident_blocks, int split_blocks, int splits) {
    trial.cluster = cluster, trial.resident_blocks = resident_blocks, trial.split_blocks = split_blocks;
    trial.most_splits = std::min({splits, kMaxSplits, trial.k_order.steps()});
    if (const double found = cost(trial, options); found < least) least = found, problem = trial;
  };

  for (int columns = options.narrowest; columns <= options.widest; columns *= 2) {
    const bool last = columns == options.widest || columns >= trial.columns;
    if (columns < options.tactic.tile_columns && !last) continue;
    trial.tile_columns = columns;
    trial.column_tiles = Divisor(ceil_div(trial.columns, columns));
    trial.row_tile_width = Divisor(int64_t{trial.column_tiles.value()} * trial.groups);
    const int resident = sm_count * (columns <= options.widest_sharing ? 2 : 1);
    const int stored = static_cast<int>(std::min<size_t>(options.scratch_bytes / tile_bytes(columns), 1 << 16));

    bool forced_in_cluster = false;
    for (int cluster = 2; options.clusters && cluster <= kLargestCluster; cluster *= 2) {
      const int blocks = forced <= 0 || forced == cluster ? cluster * hopper::resident_clusters(cluster) : 0;
      if (blocks > 0) consider(cluster, blocks, blocks, cluster), forced_in_cluster = forced > 0;
    }
    if (forced <= 0) {
      for (int splits : {1, 2, 3, 4, 6, 8, 12, 16, 32}) consider(1, resident, std::min(stored, resident), splits);
    } else if (!forced_in_cluster) {
      consider(1, resident, stored, forced);
    }
    if (last || options.tactic.tile_columns > 0) break;
  }
  if (least == kNever) return least;
  problem.known_plan = problem.plan_split_k(options.rows);
  // Clusters leave some SMs unused, and cost a little to launch.
  if (!options.rows_vary && problem.known_plan.split_tiles == 0) problem.most_splits = problem.cluster = 1;
  return least;
}

}  // namespace trtconv::gemm
