// Sparse convolution of few channels. The weights stay in shared memory, and each warp gathers into its registers.
#pragma once

#include "kernels/gemm/warp_tile.cuh"
#include "kernels/sparse/neighbours.cuh"

namespace trtconv::sparse {

constexpr int kFewChannelsThreads = 512;

// A step of K is one tap of rows of up to 64 bytes, or several taps of shorter ones. The map has at least 32 columns.
template <class T, int kColumns, bool kLines, class Epilogue>
__global__ __launch_bounds__(kFewChannelsThreads, 1) void few_channels_conv(const __grid_constant__ Neighbours n,
                                                                            const __grid_constant__ Epilogue epilogue,
                                                                            const gemm::ResidentWeights resident,
                                                                            const T* weights, int columns, int steps) {
  constexpr int kRows = 4, kSteps = kColumns == 32 ? 3 : 2;
  pdl_wait();
  extern __shared__ uint4 resident_memory[];
  const uint32_t memory = gemm::shared_address(resident_memory);
  // Neighbouring rows gather the same inputs, so a block takes them together.
  const int rows = n.count(), share = ceil_div<unsigned>(ceil_div(rows, 32), gridDim.x) * 32;
  const int begin = blockIdx.x * share, end = min(begin + share, rows);
  if (begin >= end) return;
  const int pitch = n.pitches[0], shift = min(pitch - 1, 2), capacity = n.count.capacity;
  resident.fill(memory, [&](int column, int index) {
    const int tap = index >> shift, vector = index - (tap << shift);
    const bool real = column < columns && tap < n.taps && vector < pitch;
    return real ? weights + ((column * n.taps + tap) * pitch + vector) * Vector<T>::kSize : nullptr;
  });

  const int first_tap = gemm::quad_lane() >> shift, vector = gemm::quad_lane() - (first_tap << shift);
  const auto tap_of = [&](int step) { return (step * gemm::kQuadLanes >> shift) + first_tap; };
  for (int top = begin + threadIdx.x / 32 * 32; top < end; top += kFewChannelsThreads) {
    const int upper = min(top, capacity - 32) + gemm::quad_row(0);
    uint32_t sources[kSteps][kRows];
    const auto look_up = [&](int first) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t tap = min(tap_of(first + step), n.taps - 1);
        const uint32_t* entries = n.map + ((kLines ? n.offset_of(tap) : tap * capacity) + upper);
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
        const uint32_t limit = tap_of(first + step) < n.taps && vector < pitch ? n.input_rows : 0;
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const uint32_t source =
              kLines ? row_in_line(sources[step][i], n.bit_of(tap_of(first + step))) : sources[step][i];
          a[step][i] = Vector<T>::load_if(source < limit, n.vector_of_first<T>(source * pitch + vector));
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

}  // namespace trtconv::sparse
