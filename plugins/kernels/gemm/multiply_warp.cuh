// The portable multiply policy: eight warps on the tensor cores, or on FMA for true FP32. They lie in a 4 x 2 grid, or
// for 256 columns in a 2 x 4 grid, whose square parts read a third less from shared memory for each product.
#pragma once

#include "kernels/gemm/tile.cuh"

namespace trtconv::gemm {

template <class T, int kTileColumns, bool kTensorCores = true>
class WarpMultiply {
  static constexpr int kWarpsAcross = kTileColumns == 256 ? 4 : 2;
  static constexpr int kRowBlocks = kWarpsAcross;                        // Of 16 rows.
  static constexpr int kColumnBlocks = kTileColumns / kWarpsAcross / 8;  // Of 8 columns.

 public:
  static constexpr int kColumns = kTileColumns;

  // The tensor cores' operands for a quarter of a step.
  struct Fragments {
    uint32_t a[kRowBlocks][4], b[kColumnBlocks / 2][4];
  };

  __device__ WarpMultiply() : a_(first_row() * kStepBytes), b_(kRowTileBytes + first_column() * kStepBytes) {
    if constexpr (kTensorCores) {
      a_ += swizzled(lane() % 16, lane() / 16), b_ += swizzled(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
      asm volatile("" : "+r"(a_), "+r"(b_));  // Or they are worked out in each step.
    }
  }

  // Or some of its four quarters.
  __device__ void add_step(uint32_t stage, int first_quarter = 0, int quarters = 4) {
    if constexpr (!kTensorCores) {
      multiply_scalars(stage + a_, stage + b_, 2 * first_quarter, 2 * (first_quarter + quarters));
    } else {
#pragma unroll
      for (int i = 0; i < quarters; ++i) add(load(stage, first_quarter + i));
    }
  }

  __device__ Fragments load(uint32_t stage, int quarter) const {
    const uint32_t a = (stage + a_) ^ quarter * kStepBytes / 4, b = (stage + b_) ^ quarter * kStepBytes / 4;
    Fragments loaded;
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) load_operand(loaded.a[m], a + m * 16 * kStepBytes);
#pragma unroll
    for (int n = 0; n < kColumnBlocks / 2; ++n) load_operand(loaded.b[n], b + n * 16 * kStepBytes);
    return loaded;
  }

  __device__ void add(const Fragments& fragments) {
#pragma unroll
    for (int n = 0; n < kColumnBlocks; ++n) {
      const uint32_t* b = fragments.b[n / 2] + n % 2 * 2;
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) mma<T>(accumulators_[m][n], fragments.a[m], b[0], b[1]);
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

  uint32_t a_, b_;  // Where in a stage this thread's reads start.
  Accumulator<T> accumulators_[kRowBlocks][kColumnBlocks][4] = {};
};

}  // namespace trtconv::gemm
