// Sparse convolution: on the main loop or, for narrow layers, by warps that gather straight into their registers.
#pragma once

#include "kernels/gemm/launch.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/neighbour_loader.cuh"

namespace trtconv {

constexpr int kNarrowThreads = 512;

// A step of K is one tap of rows of up to 64 bytes, or several taps of shorter ones. The map has at least 32 columns.
template <class T, int kColumns, class Epilogue>
__global__ __launch_bounds__(kNarrowThreads,
                             1) void narrow_sparse_conv(const __grid_constant__ NeighbourLoader<T> loader,
                                                        const __grid_constant__ Epilogue epilogue,
                                                        const gemm::ResidentWeights resident, const T* weights,
                                                        int columns, int steps) {
  constexpr int kRows = 4, kSteps = kColumns == 32 ? 3 : 2;
  pdl_wait();
  extern __shared__ uint4 resident_memory[];
  const uint32_t memory = gemm::shared_address(resident_memory);
  // Neighbouring rows gather the same inputs, so a block takes them together.
  const int rows = loader.rows(), share = ceil_div<unsigned>(ceil_div(rows, 32), gridDim.x) * 32;
  const int begin = blockIdx.x * share, end = min(begin + share, rows);
  if (begin >= end) return;
  const int pitch = loader.input.pitch, shift = min(pitch - 1, 2), capacity = loader.count.capacity;
  resident.fill(memory, [&](int column, int index) {
    const int tap = index >> shift, vector = index - (tap << shift);
    const bool real = column < columns && tap < loader.taps && vector < pitch;
    return real ? weights + ((column * loader.taps + tap) * pitch + vector) * Vector<T>::kSize : nullptr;
  });

  const int first_tap = gemm::quad_lane() >> shift, vector = gemm::quad_lane() - (first_tap << shift);
  const auto tap_of = [&](int step) { return (step * gemm::kQuadLanes >> shift) + first_tap; };
  for (int top = begin + threadIdx.x / 32 * 32; top < end; top += kNarrowThreads) {
    const int upper = min(top, capacity - 32) + gemm::quad_row(0);
    uint32_t sources[kSteps][kRows];
    const auto look_up = [&](int first) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int* entries = loader.map + (min(tap_of(first + step), loader.taps - 1) * capacity + upper);
#pragma unroll
        for (int i = 0; i < kRows; ++i) sources[step][i] = __ldg(entries + 8 * i);
      }
    };
    look_up(0);
    gemm::WarpTile<T, kRows, kColumns> tile;
#pragma unroll 1
    for (int first = 0; first < steps; first += kSteps) {
      Vector<T> a[kSteps][kRows];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t limit = tap_of(first + step) < loader.taps && vector < pitch ? loader.input_rows : 0;
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const uint32_t source = sources[step][i];
          a[step][i] = Vector<T>::load_if(source < limit, loader.input.address(source * pitch + vector));
        }
      }
      look_up(first + kSteps);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (first + step < steps) tile.add(a[step], resident, memory, (first + step) * gemm::kQuadLanes);
      }
    }
    int pixels[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) pixels[i] = upper + 8 * i >= top && upper + 8 * i < end ? upper + 8 * i : -1;
    tile.deliver(epilogue, 0, columns, pixels);
  }
}

// `features` are staged, so their padding is zero. `request` has the packed weight.
template <class T, class Epilogue>
void launch_sparse_gemm(const Tensor& features, const Tensor& map, const Tensor& count, const Tensor& order,
                        const Epilogue& epilogue, gemm::Request request) {
  NeighbourLoader<T> loader(features, map, count);
  const Call& call = request.call;
  if constexpr (sizeof(T) <= 2) {
    const int columns = static_cast<int>(request.weight.size(0)), row_vectors = static_cast<int>(loader.input.pitch);
    const Device device = current_device();
    if (row_vectors <= gemm::kQuadLanes && request.rows >= 32 && columns <= 64 && loader.taps < 1 << 10 &&
        call.tactic.tile_columns == 0 && call.tactic.splits == 0 &&
        device.compute_capability >= call.precision.compute_capability) {
      const int steps = ceil_div(loader.taps << std::min(row_vectors - 1, 2), gemm::kQuadLanes);
      const gemm::ResidentWeights resident(columns <= 32 ? 32 : 64, steps * gemm::kQuadLanes);
      const unsigned blocks = std::min(ceil_div(request.rows, 32), device.sm_count);
      if (resident.bytes() <= device.shared_bytes) {
        return launch_kernel(columns <= 32 ? narrow_sparse_conv<T, 32, Epilogue> : narrow_sparse_conv<T, 64, Epilogue>,
                             {blocks, kNarrowThreads, resident.bytes()}, call.stream, loader, epilogue, resident,
                             request.weight.as<const T>(), columns, steps);
      }
    }
  }
  const int64_t row_bytes = request.weight.size(2) * sizeof(T), entries = (map.size(0) + 2) * map.size(1);
  const bool skips_taps = row_bytes % gemm::kStepBytes == 0 && row_bytes <= 1 << 16;
  // A wide layer that has no order makes its own, if it has more tiles than the slowest of them would hold up.
  const bool sorts = !count && loader.taps >= 4 && loader.taps <= kMostSortedTaps &&
                     row_bytes * request.weight.size(0) >= 1 << 15 &&
                     request.rows >= 2 * current_device().sm_count * gemm::kTileRows && entries <= INT32_MAX &&
                     entries * sizeof(int) <= request.scratch.left();
  if (skips_taps && (order || sorts)) {
    int* sorted = order ? order.as<int>() : request.scratch.take<int>(entries);
    if (!order) order_rows(map, count, sorted, call.stream);
    loader.map = sorted, loader.is_sorted = true;
  }
  gemm::launch(loader, epilogue, request);
}

}  // namespace trtconv
