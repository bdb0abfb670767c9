// Chooses a tile and a multiply policy for a loader, and launches the main loop.
#pragma once

#include <algorithm>
#include <climits>

#include "kernels/device.h"
#include "kernels/gemm/main_loop.cuh"
#include "kernels/gemm/multiply_warp.cuh"
#include "kernels/gemm/multiply_warpgroup.cuh"
#include "kernels/workspace.h"

namespace trtconv::gemm {

struct Request {
  const Call& call;
  const Tensor& weight;  // Packed: [output channels, taps..., padded channels of a group].
  int groups;
  int channels;  // Of a group's input.
  int rows;      // The most there can be.
  Scratch scratch;
};

template <class Loader, class Epilogue>
class Launcher {
 public:
  Launcher(const Loader& loader, const Epilogue& epilogue, const Request& request)
      : loader_(loader), epilogue_(epilogue), request_(request), device_(current_device()) {
    const Tensor& weight = request.weight;
    problem_.groups = request.groups;
    problem_.columns = static_cast<int>(weight.size(0) / request.groups);
    problem_.padded_channels = static_cast<int>(weight.size(weight.shape.rank() - 1));
    problem_.taps = static_cast<int>(weight.volume(1) / problem_.padded_channels);
    problem_.depth = DepthOrder(problem_.taps, request.channels, problem_.padded_channels, Vector<T>::kSize);
    problem_.weights = weight.data;
    problem_.partial_sums = static_cast<float*>(request.scratch.data);
    problem_.partial_capacity = static_cast<int64_t>(request.scratch.bytes / sizeof(float));
    problem_.least_steps = Loader::kCopies ? 8 : 4;
    problem_.forced_splits = request.call.tactic.splits;
    require(tiles(Loader::kNarrowestTile) < INT_MAX / kMaxSplits, "the layer is too large for one launch");
  }

  void launch() {
    const Call& call = request_.call;
    if constexpr (std::is_same_v<T, __half>) {
      if constexpr (TRTCONV_HAS_SM90A) {
        if (device_.warpgroup_mma && !call.tactic.portable) return choose_tile<WarpgroupMultiply, Loader::kWidestTile>();
      }
      choose_tile<Fp16, kWidestPortableTile>();
    } else if (call.arithmetic == Arithmetic::kTf32 && device_.compute_capability >= 80) {
      choose_tile<Tf32, kWidestPortableTile>();
    } else {
      launch_tile<WarpMultiply<Arithmetic::kFp32, 64>>();
    }
  }

 private:
  using T = typename Loader::Element;
  template <int kColumns>
  using Fp16 = WarpMultiply<Arithmetic::kFp16, kColumns>;
  template <int kColumns>
  using Tf32 = WarpMultiply<Arithmetic::kTf32, kColumns>;

  static constexpr int kWidestPortableTile = std::min(Loader::kWidestTile, 128);

  int64_t tiles(int tile_columns) const {
    return int64_t{ceil_div(request_.rows, kTileRows)} * ceil_div(problem_.columns, tile_columns) * problem_.groups;
  }

  template <class Multiply>
  size_t shared_bytes() const {
    using Pipe = Pipeline<Loader, Multiply>;
    return size_t{Pipe::kStageBytes} * Pipe::stages(device_.compute_capability);
  }

  // A wide tile fetches A less often, but leaves a small layer with too few blocks.
  bool too_wide(int tile_columns) const {
    if (const int forced = request_.call.tactic.tile_columns) return tile_columns > forced;
    return problem_.columns <= tile_columns / 2 || (tile_columns > 64 && tiles(tile_columns) * 8 < device_.multiprocessors);
  }

  template <template <int> class Multiply, int kColumns>
  void choose_tile() {
    if constexpr (kColumns > Loader::kNarrowestTile) {
      if (too_wide(kColumns) || shared_bytes<Multiply<kColumns>>() > device_.shared_bytes) {
        return choose_tile<Multiply, kColumns / 2>();
      }
    }
    launch_tile<Multiply<kColumns>>();
  }

  template <class Multiply>
  void launch_tile() {
    const cudaStream_t stream = request_.call.stream;
    const auto kernel = implicit_gemm<Loader, Multiply, Epilogue>;
    const size_t bytes = shared_bytes<Multiply>();
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
               "prepare a kernel (was trtconv built for this GPU?)");
    problem_.resident_blocks = device_.multiprocessors * Pipeline<Loader, Multiply>::kResidentBlocks;
    const Schedule schedule(problem_, request_.rows, Multiply::kColumns);
    const int blocks = Loader::kRowsOnDevice ? problem_.resident_blocks : schedule.blocks();
    kernel<<<blocks, kThreads, bytes, stream>>>(loader_, epilogue_, problem_);
    check_launch();

    if (Loader::kRowsOnDevice || schedule.splits() > 1) {
      constexpr int kReduceThreads = 128;
      const int64_t runs = request_.rows * problem_.partial_pitch() / kChannelAlignment;
      const auto grid = std::min<int64_t>(ceil_div<int64_t>(runs, kReduceThreads), 8 * device_.multiprocessors);
      reduce_splits<<<grid, kReduceThreads, 0, stream>>>(loader_, epilogue_, problem_, Multiply::kColumns);
      check_launch();
    }
  }

  const Loader& loader_;
  const Epilogue& epilogue_;
  const Request& request_;
  Device device_;
  Problem problem_ = {};
};

// Besides what the main loop asks, the loader names the tiles worth compiling: kNarrowestTile to kWidestTile columns.
template <class Loader, class Epilogue>
void launch(const Loader& loader, const Epilogue& epilogue, const Request& request) {
  Launcher<Loader, Epilogue>(loader, epilogue, request).launch();
}

}  // namespace trtconv::gemm
