// The kernels of sparse convolutions, and the choice among them.
#pragma once

#include "core/kernel_table.h"
#include "kernels/gemm/launch.cuh"
#include "kernels/sparse/few_channels.cuh"
#include "kernels/sparse/launch.cuh"
#include "kernels/sparse/neighbour_loader.cuh"

namespace trtconv::sparse {

struct Layer {
  const Call& call;
  const Gather& gather;  // Its features are staged.
  const Tensor& weight;  // Packed.
  int channels;
  int usual_rows;  // A guess, or zero.
  Scratch scratch;
};

template <class T, class Epilogue>
struct Launch : Layer {
  int columns() const { return static_cast<int>(weight.size(0)); }
  int likely_rows() const {
    return usual_rows ? std::min(usual_rows, neighbours.count.capacity) : neighbours.count.capacity;
  }
  bool fills_steps() const { return neighbours.row_vectors() % gemm::kLoadGroupLanes == 0; }
  bool has_mma() const { return sizeof(T) <= 2 && device.compute_capability >= call.precision.compute_capability; }

  // A layer that has no masks makes its own order, if it is wide, and has more tiles than the slowest would hold up.
  Neighbours ordered(Scratch& room) const {
    constexpr int kLeastTaps = 4, kLeastTapBytes = 1 << 14, kLeastRowsPerSm = 256;
    Neighbours result = neighbours;
    const int64_t rows = result.count.capacity, entries = (result.taps + 2) * rows;
    if (!result.masks && !gather.count && result.taps >= kLeastTaps && result.taps <= kMostSortedTaps &&
        int64_t{result.row_vectors()} * kVectorBytes * columns() >= kLeastTapBytes &&
        rows >= kLeastRowsPerSm * device.sm_count && entries * sizeof(int) <= room.left()) {
      uint32_t* order = room.take<uint32_t>(entries);
      order_rows(gather.map, gather.count, reinterpret_cast<int*>(order), call.stream);
      result.use_order(order);
    }
    return result;
  }

  const Epilogue& epilogue;
  Neighbours neighbours = {gather, static_cast<int>(weight.size(1))};
  Device device = current_device();
};

template <class T, class Epilogue>
struct FewChannelsKernel {
  using Launch = sparse::Launch<T, Epilogue>;

  static int steps(const Launch& launch) {
    return ceil_div(launch.neighbours.taps << std::min(launch.neighbours.pitches[0] - 1, 2), kQuadLanes);
  }
  static gemm::ResidentWeights resident(const Launch& launch) {
    return {launch.columns() <= 32 ? 32 : 64, steps(launch) * kQuadLanes};
  }

  static bool supports(const Launch& launch) {
    const Neighbours& n = launch.neighbours;
    return launch.has_mma() && launch.gather.map && !launch.gather.joined && n.pitches[0] <= kQuadLanes &&
           n.count.capacity >= 32 && launch.columns() <= 64 && n.taps < 1 << 10 &&
           resident(launch).bytes() <= launch.device.shared_bytes;
  }
  static double cost(const Launch& launch) { return wins_if(!launch.call.tactic.asks_for_main_loop()); }
  static void run(const Launch& launch) {
    if constexpr (sizeof(T) <= 2) {
      Gather unsorted = launch.gather;
      unsorted.order = {};
      const Neighbours n(unsorted, launch.neighbours.taps);
      const auto narrow =
          n.lines ? few_channels_conv<T, 32, true, Epilogue> : few_channels_conv<T, 32, false, Epilogue>;
      const auto wide = n.lines ? few_channels_conv<T, 64, true, Epilogue> : few_channels_conv<T, 64, false, Epilogue>;
      const unsigned blocks = std::min(ceil_div(n.count.capacity, 32), launch.device.sm_count);
      launch_kernel(launch.columns() <= 32 ? narrow : wide, {blocks, kFewChannelsThreads, resident(launch).bytes()},
                    launch.call.stream, n, launch.epilogue, resident(launch), launch.weight.template as<const T>(),
                    launch.columns(), steps(launch));
    }
  }

  static constexpr Kernel<Launch> kRow = {"few_channels", supports, cost, run};
};

template <class T, class Epilogue>
struct GatherKernel {
  using Launch = sparse::Launch<T, Epilogue>;

  static bool uses_wgmma(const Launch& launch) { return launch.device.hopper && !launch.call.tactic.portable; }
  // The one that pads least, and of those the widest.
  static int tile_columns(const Launch& launch) {
    const int columns = launch.columns();
    if (!uses_wgmma(launch)) return columns <= 48 ? 48 : 96;
    return columns <= 64 ? 64 : ceil_div(columns, 96) * 96 < ceil_div(columns, 128) * 128 ? 96 : 128;
  }

  static bool supports(const Launch& launch) {
    const Problem problem(launch.neighbours, launch.weight);
    const int64_t staged = staged_weight_vectors(problem, tile_columns(launch));
    return launch.has_mma() && launch.device.compute_capability >= 80 && launch.device.shared_bytes >= 80 << 10 &&
           (staged + 32) * kVectorBytes <= launch.scratch.left();
  }
  // It has no split-K, so it needs rows for every SM. It then wins where the main loop pads its columns or cannot skip
  // taps, and with wgmma wherever wide tiles skip many, since its taller ones fetch the weights less often.
  static double cost(const Launch& launch) {
    constexpr int kLeastRowsPerSm = 200;
    const int columns = launch.columns(), padded = ceil_div(columns, tile_columns(launch)) * tile_columns(launch);
    const bool pads_less = padded < (columns <= 64 ? 64 : ceil_div(columns, 128) * 128) && columns > 32;
    const bool skips_more = launch.neighbours.masks && (!launch.fills_steps() || (launch.gather.order && columns > 64));
    return wins_if(!launch.call.tactic.asks_for_main_loop() && launch.neighbours.taps > 1 &&
                   launch.likely_rows() >= kLeastRowsPerSm * launch.device.sm_count &&
                   (pads_less || (skips_more && uses_wgmma(launch))));
  }

  template <class Shape>
  static void run_tiles(const Launch& launch) {
    launch_tiles<T, Shape>({launch.neighbours, launch.weight}, launch.epilogue, launch.scratch, launch.call.stream);
  }
  static void run(const Launch& launch) {
    if constexpr (sizeof(T) <= 2) {
      const int columns = tile_columns(launch);
      if constexpr (TRTCONV_HAS_SM90A) {
        if (uses_wgmma(launch)) {
          if (columns == 64) return run_tiles<Tile<64, 12, 16, 4, true>>(launch);
          if (columns == 96) return run_tiles<Tile<96, 12, 16, 3, true>>(launch);
          return run_tiles<Tile<128, 12, 16, 3, true>>(launch);
        }
      }
      columns == 48 ? run_tiles<Tile<48, 10, 32, 3, false>>(launch) : run_tiles<Tile<96, 6, 32, 3, false>>(launch);
    }
  }

  static constexpr Kernel<Launch> kRow = {"gather", supports, cost, run};
};

template <class T, class Epilogue>
void launch_on_main_loop(const Launch<T, Epilogue>& launch) {
  Scratch scratch = launch.scratch;
  const bool skips_taps = launch.fills_steps() && launch.neighbours.row_vectors() <= 1 << 12;
  const Neighbours n = skips_taps ? launch.ordered(scratch) : launch.neighbours;
  // Where the rows vary, the tile is chosen for shares of these.
  const bool rows_vary = static_cast<bool>(launch.gather.count);
  const int rows = rows_vary ? std::min(3 * launch.likely_rows(), n.count.capacity) : n.count.capacity;
  const gemm::Request request = {launch.call, launch.weight, 1, launch.channels, rows, scratch, rows_vary};
  if (launch.gather.map && !launch.gather.joined && !n.lines)
    return gemm::launch(NeighbourLoader<T, true>(n, skips_taps), launch.epilogue, request);
  gemm::launch(NeighbourLoader<T, false>(n, skips_taps), launch.epilogue, request);
}

template <class T, class Epilogue>
void convolve(const Layer& layer, const Epilogue& epilogue) {
  require(layer.gather.features.size(0) * layer.weight.size(2) / Vector<T>::kSize <= UINT32_MAX,
          "a tensor is larger than 64 GiB. Split the batch");
  require(layer.weight.size(2) < 1 << 28 && layer.gather.rows().value() < 1 << 29 &&
              layer.gather.rows().value() / gemm::kTileRows * layer.weight.size(0) < INT32_MAX,
          "the layer is too large for one launch");
  static constexpr Kernel<Launch<T, Epilogue>> kGemm = {"gemm", any_layer, always_wins, launch_on_main_loop};
  launch_cheapest({&FewChannelsKernel<T, Epilogue>::kRow, &GatherKernel<T, Epilogue>::kRow, &kGemm},
                  Launch<T, Epilogue>{layer, epilogue});
}

}  // namespace trtconv::sparse
