// Chooses a tile's width, and says when a split over K pays, from a model of the cycles that each choice takes.
// `python -m benchmarks tile_rule` holds the choice against the best one on random shapes.
#pragma once

#include <algorithm>

#include "kernels/gemm/schedule.cuh"

namespace trtconv::gemm {

struct TileCosts {
  TileCosts(int loader_cycles, int columns)
      : step(std::max(
            loader_cycles + 128 + 2 * columns,
            columns < 128 ? 0 : 400 + 5 * columns / 2)),  // Wide tiles have one crew, and fill the tensor cores.
        tile(800 + 12 * columns),
        reduction(4000) {}

  int step, tile, reduction;
};

// Fills in what depends on the tile, and gives the cycles expected.
inline int64_t plan_tile(Problem& problem, int columns, int resident_blocks, int loader_cycles, size_t scratch_bytes,
                         int rows) {
  const TileCosts costs(loader_cycles, columns);
  const size_t tile_bytes = size_t{kTileRows} * columns * sizeof(float);
  problem.tile_columns = columns;
  problem.resident_blocks = resident_blocks;
  problem.partial_tiles = static_cast<int>(std::min<size_t>(scratch_bytes / tile_bytes, 1 << 16));
  problem.least_steps = ceil_div(costs.tile, costs.step);
  problem.least_saving = ceil_div(costs.reduction + costs.tile, costs.step);

  const Schedule schedule(problem, rows);
  int64_t cycles =
      ceil_div(schedule.whole_tiles(), resident_blocks) * (int64_t{problem.depth.steps()} * costs.step + costs.tile);
  if (schedule.split_tiles() > 0) {
    constexpr int kL2BytesPerCycle = 2000;
    cycles += int64_t{schedule.split_steps()} * costs.step + costs.tile + costs.reduction +
              schedule.split_tiles() * schedule.splits() * tile_bytes / kL2BytesPerCycle;
  }
  return cycles;
}

}  // namespace trtconv::gemm
