// The portable multiply policy: eight warps on the tensor cores, or on FMA for true FP32. They lie in a 4 x 2 grid, or
// for 256 columns in a 2 x 4 grid, whose square parts read a third less from shared memory for each product.
#pragma once

#include "kernels/gemm/tile.cuh"

namespace trtconv::gemm {

template <class T, int kTileColumns, bool kTensorCores = true>
class WarpMultiply {
 public:
  static constexpr int kColumns = kTileColumns;

  // Or some of its four quarters.
  __device__ void add_step(uint32_t stage, int first_quarter = 0, int quarters = 4) {
    const uint32_t a = stage + first_row() * kStepBytes;
    const uint32_t b = stage + kRowTileBytes + first_column() * kStepBytes;
    if constexpr (!kTensorCores) {
      multiply_scalars(a, b, 2 * first_quarter, 2 * (first_quarter + quarters));
    } else {
      multiply_matrices(a, b, 2 * first_quarter, 2 * (first_quarter + quarters));
    }
  }

  // Calls `visit(row, column, sum, sum of the next column)` for all that this thread holds.
  template <class Visit>
  __device__ void for_each_pair(Visit visit) const {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        const int row = first_row() + m * 16 + lane() / 4;
        const int column = first_column() + n * 8 + lane() % 4 * 2;
        visit(row, column, accumulators_[m][n][0], accumulators_[m][n][1]);
        visit(row + 8, column, accumulators_[m][n][2], accumulators_[m][n][3]);
      }
    }
  }

 private:
  static constexpr int kWarpsAcross = kColumns == 256 ? 4 : 2;
  static constexpr int kRowBlocks = kWarpsAcross;                    // Of 16 rows.
  static constexpr int kColumnBlocks = kColumns / kWarpsAcross / 8;  // Of 8 columns.

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int first_row() { return threadIdx.x / (32 * kWarpsAcross) * (16 * kRowBlocks); }
  __device__ static int first_column() { return threadIdx.x / 32 % kWarpsAcross * (8 * kColumnBlocks); }

  __device__ static void load_operand(uint32_t (&words)[4], uint32_t address) {
    load_matrices(words, address);
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (uint32_t& word : words) round_to_tf32(word);
    }
  }

  __device__ void multiply_matrices(uint32_t a_tile, uint32_t b_tile, int first, int end) {
#pragma unroll
    for (int vector = first; vector < end; vector += 2) {
      uint32_t a[kRowBlocks][4];
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) {
        load_operand(a[m], a_tile + m * 16 * kStepBytes + swizzled(lane() % 16, vector + lane() / 16));
      }
#pragma unroll
      for (int n = 0; n < kColumnBlocks; n += 2) {
        uint32_t b[4];
        load_operand(b, b_tile + n * 8 * kStepBytes + swizzled(lane() / 16 * 8 + lane() % 8, vector + lane() / 8 % 2));
#pragma unroll
        for (int m = 0; m < kRowBlocks; ++m) {
          mma<T>(accumulators_[m][n], a[m], b[0], b[1]);
          mma<T>(accumulators_[m][n + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  __device__ void multiply_scalars(uint32_t a_tile, uint32_t b_tile, int first, int end) {
#pragma unroll 2
    for (int vector = first; vector < end; ++vector) {
      Vector<float> a[2 * kRowBlocks];
#pragma unroll
      for (int i = 0; i < 2 * kRowBlocks; ++i) a[i] = load_shared<float>(a_tile + swizzled(i * 8 + lane() / 4, vector));
#pragma unroll
      for (int j = 0; j < 2 * kColumnBlocks; ++j) {
        const Vector<float> b = load_shared<float>(b_tile + swizzled(j / 2 * 8 + lane() % 4 * 2 + j % 2, vector));
#pragma unroll
        for (int i = 0; i < 2 * kRowBlocks; ++i) {
          float& sum = accumulators_[i / 2][j / 2][i % 2 * 2 + j % 2];
          sum = fmaf(a[i][3], b[3], fmaf(a[i][2], b[2], fmaf(a[i][1], b[1], fmaf(a[i][0], b[0], sum))));
        }
      }
    }
  }

  Accumulator<T> accumulators_[kRowBlocks][kColumnBlocks][4] = {};
};

}  // namespace trtconv::gemm
