// Sparse convolution: on the main loop or, for narrow layers, by warps that gather straight into their registers.
#pragma once

#include "kernels/gemm/launch.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/neighbour_loader.cuh"

namespace trtconv {

constexpr int kNarrowThreads = 512;

// K runs through the vectors of one tap after another.
template <class T, int kColumns, class Epilogue>
__global__ __launch_bounds__(kNarrowThreads,
                             1) void narrow_sparse_conv(const __grid_constant__ NeighbourLoader<T> loader,
                                                        const __grid_constant__ Epilogue epilogue,
                                                        const gemm::ResidentWeights resident, const T* weights,
                                                        int columns, const Divisor row_vectors) {
  constexpr int kRows = 4, kSteps = kColumns == 32 ? 3 : 2;
  pdl_wait();
  extern __shared__ uint4 resident_memory[];
  const uint32_t memory = gemm::shared_address(resident_memory);
  // Neighbouring rows gather the same inputs, so a block takes them together.
  const int rows = loader.rows(), share = ceil_div<unsigned>(ceil_div(rows, 32), gridDim.x) * 32;
  const int begin = blockIdx.x * share, end = min(begin + share, rows), vectors = loader.taps * row_vectors.value();
  if (begin >= end) return;
  resident.fill(memory, [&](int column, int vector) {
    const bool real = column < columns && vector < vectors;
    return real ? Vector<T>::load(weights + (column * vectors + vector) * Vector<T>::kSize) : Vector<T>{};
  });
  __syncthreads();

  for (int top = begin + threadIdx.x / 32 * 32; top < end; top += kNarrowThreads) {
    int pixels[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) pixels[i] = top + gemm::quad_row(i) < end ? top + gemm::quad_row(i) : -1;
    uint32_t sources[kSteps][kRows];
    const auto look_up = [&](int first) {
#pragma unroll
      for (int i = 0; i < kSteps * kRows; ++i) {
        const int tap = row_vectors.divide(first + i / kRows * gemm::kQuadLanes + gemm::quad_lane()).quotient;
        sources[i / kRows][i % kRows] =
            tap < loader.taps && pixels[i % kRows] >= 0 ? loader.entry(tap, pixels[i % kRows]) : -1;
      }
    };
    look_up(0);
    gemm::WarpTile<T, kRows, kColumns> tile;
#pragma unroll 1
    for (int first = 0; first < vectors; first += kSteps * gemm::kQuadLanes) {
      Vector<T> a[kSteps][kRows] = {};
#pragma unroll
      for (int i = 0; i < kSteps * kRows; ++i) {
        const int vector = row_vectors.divide(first + i / kRows * gemm::kQuadLanes + gemm::quad_lane()).remainder;
        const uint32_t source = sources[i / kRows][i % kRows];
        if (source < loader.input_rows)
          a[i / kRows][i % kRows] = loader.input.load(source * loader.input.pitch + vector);
      }
      look_up(first + kSteps * gemm::kQuadLanes);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (first + step * gemm::kQuadLanes < vectors)
          tile.add(a[step], resident, memory, first + step * gemm::kQuadLanes);
      }
    }
    tile.deliver(epilogue, 0, columns, pixels);
  }
}

// `features` are staged, so their padding is zero. `request` has the packed weight.
template <class T, class Epilogue>
void launch_sparse_gemm(const Tensor& features, const Tensor& map, const Tensor& count, const Epilogue& epilogue,
                        gemm::Request request) {
  NeighbourLoader<T> loader(features, map, count);
  const Call& call = request.call;
  if constexpr (sizeof(T) <= 2) {
    const int columns = static_cast<int>(request.weight.size(0)), row_vectors = static_cast<int>(loader.input.pitch);
    const Device device = current_device();
    if (row_vectors <= gemm::kQuadLanes && columns <= 64 && loader.taps < 1 << 10 && call.tactic.tile_columns == 0 &&
        call.tactic.splits == 0 && device.compute_capability >= call.precision.compute_capability) {
      const gemm::ResidentWeights resident(columns <= 32 ? 32 : 64, loader.taps * row_vectors);
      const unsigned blocks = std::min(ceil_div(request.rows, 32), device.sm_count);
      if (resident.bytes() <= device.shared_bytes) {
        return launch_kernel(columns <= 32 ? narrow_sparse_conv<T, 32, Epilogue> : narrow_sparse_conv<T, 64, Epilogue>,
                             {blocks, kNarrowThreads, resident.bytes()}, call.stream, loader, epilogue, resident,
                             request.weight.as<const T>(), columns, Divisor(row_vectors));
      }
    }
  }
  loader.order = order_rows(map, count, request.weight, request.scratch, call.stream);
  gemm::launch(loader, epilogue, request);
}

}  // namespace trtconv
