// wgmma leaves each of four threads two neighbouring columns in every eight, but an epilogue wants runs of eight.
//
// So TMA deals the weights' rows out: the first pair of every run, then the second of every run, and so on.
// A thread's accumulators are then whole runs. It can only deal whole runs, so otherwise the threads swap their
// accumulators.
#pragma once

#include <array>

#include "kernels/hopper/tensor_map.h"
#include "kernels/vector.cuh"

namespace trtconv::hopper {

class ColumnOrder {
 public:
  using Runs = float[2][kRunWidth];

  // `columns` are those of one group.
  __host__ __device__ explicit ColumnOrder(int columns) : dealt_(columns % kRunWidth == 0) {}

  // What stands for the weights' first axis in their tensor map.
  std::array<Axis, 3> axes(const Tensor& weight, int tile_columns) const {
    const int64_t rows = weight.size(0), row = weight.volume(1);
    if (!dealt_) return {{{1, row, 1}, {rows, row, tile_columns}, {1, row, 1}}};
    return {{{2, row, 2}, {rows / 8, 8 * row, tile_columns / 8}, {4, 2 * row, 4}}};
  }
  // Where a tile starts on the middle one of those. On the others it starts at 0.
  __device__ int coordinate(uint32_t first_column) const { return dealt_ ? first_column / 8 : first_column; }

  // The columns from 32 * part + 8 * (lane % 4), of the warp's rows lane / 4 and lane / 4 + 8. For the whole warp.
  // The parts of several products are numbered on from one to the next.
  template <int kProducts, int kCount>
  __device__ void take(const float (&accumulators)[kProducts][kCount], int part, Runs& runs) const {
    if (dealt_) return select<true, 0, kProducts * kCount / 16>(accumulators, part, runs);
    select<false, 0, kProducts * kCount / 16>(accumulators, part, runs);
    swap_pairs<1>(runs);
    swap_pairs<2>(runs);
  }

  // The same for a part that is known at compile time, where the rows were dealt. It costs no instruction.
  template <int kCount>
  __device__ static void take_dealt(const float (&accumulators)[kCount], int part, Runs& runs) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      runs[i % 4 / 2][i / 4 * 2 + i % 2] = accumulators[4 * (i / 4 * (kCount / 16) + part) + i % 4];
  }

 private:
  // A tree of branches, since an array that is indexed at run time would leave the registers.
  template <bool kDealt, int kFirst, int kEnd, int kProducts, int kCount>
  __device__ static void select(const float (&accumulators)[kProducts][kCount], int part, Runs& runs) {
    if constexpr (kEnd - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      part < kMiddle ? select<kDealt, kFirst, kMiddle>(accumulators, part, runs)
                     : select<kDealt, kMiddle, kEnd>(accumulators, part, runs);
    } else {
      constexpr int kParts = kCount / 16, kPart = kFirst % kParts;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int pair = i / 4, eighth = kDealt ? pair * kParts + kPart : 4 * kPart + pair;
        asm volatile("mov.f32 %0, %1; // %2"
                     : "=f"(runs[i % 4 / 2][2 * pair + i % 2])
                     : "f"(accumulators[kFirst / kParts][4 * eighth + i % 4]), "n"(kFirst));
      }
    }
  }

  // One of the two rounds that transpose four pairs among four lanes.
  template <int kBit>
  __device__ static void swap_pairs(Runs& runs) {
    const bool upper = threadIdx.x & kBit;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i & 2 * kBit) continue;
      float &low = runs[i / 8][i % 8], &high = runs[i / 8][i % 8 + 2 * kBit];
      const float other = __shfl_xor_sync(~0u, upper ? low : high, kBit);
      low = upper ? other : low, high = upper ? high : other;
    }
  }

  bool dealt_;
};

}  // namespace trtconv::hopper
