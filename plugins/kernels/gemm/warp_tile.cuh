// A GEMM for layers whose weights fit into shared memory. Each warp works alone, with A in its registers.
//
// The order of K is free as long as A and the weights agree. So the four lanes that share a row of an mma each hold one
// whole vector of it, as it was loaded, and read the same vector of a column of the weights.
#pragma once

#include "kernels/gemm/instructions.cuh"
#include "kernels/gemm/per_channel.cuh"
#include "kernels/integer.cuh"

namespace trtconv::gemm {

constexpr int kQuadLanes = 4;

__device__ inline int quad_lane() { return threadIdx.x % kQuadLanes; }
// A lane's i-th row of its warp's tile.
__device__ inline int quad_row(int i) { return threadIdx.x % 32 / kQuadLanes + 8 * i; }
// The column that has this place among an mma's, dealt so that each lane's accumulators are runs of eight.
__device__ inline int dealt_column(int place) {
  return place / 32 * 32 + place % 8 / 2 * 8 + place % 32 / 8 * 2 + place % 2;
}

// At the start of a block's shared memory.
class ResidentWeights {
 public:
  // With this pitch, two neighbouring quads read different banks.
  ResidentWeights(int columns, int vectors)
      : columns_(columns), pitch_(ceil_div(vectors, kQuadLanes) * kQuadLanes | 4) {}

  __host__ __device__ size_t bytes() const { return size_t{kVectorBytes} * columns_ * pitch_.value(); }
  __device__ int pitch() const { return pitch_.value(); }

  // `source(column, vector)` must give zeros past the last vector. The caller synchronises.
  template <class Source>
  __device__ void fill(uint32_t memory, Source source) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < columns_ * pitch(); i += blockDim.x) {
      const auto [place, vector] = pitch_.divide(i);
      store_shared(memory + i * kVectorBytes, source(dealt_column(place), vector).words);
    }
  }

 private:
  int columns_;
  Divisor pitch_;
};

// Of 8 * kRows rows.
template <class T, int kRows, int kColumns>
class WarpTile {
 public:
  static constexpr int kParts = kColumns / 32;

  // `a` holds this lane's vector of each of its rows. That is the quad's `first` vector of K, or one of the next three.
  __device__ void add(const Vector<T> (&a)[kRows], const ResidentWeights& weights, uint32_t memory, int first) {
    const uint32_t address = memory + (quad_row(0) * weights.pitch() + first + quad_lane()) * kVectorBytes;
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      const Vector<T> b = load_shared<T>(address + n * 8 * weights.pitch() * kVectorBytes);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int m = i % (kRows / 2), k = i / (kRows / 2) * 2;
        const Vector<T>&upper = a[2 * m], &lower = a[2 * m + 1];
        mma<T>(accumulators[m][n], {upper.words[k], lower.words[k], upper.words[k + 1], lower.words[k + 1]}, b.words[k],
               b.words[k + 1]);
      }
    }
  }

  // Calls `visit(column, runs)` with this lane's eight columns in each 32, of all its rows.
  template <class Visit>
  __device__ void for_each_run(Visit visit) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      AccumulatorRun runs[kRows];
#pragma unroll
      for (int i = 0; i < kRows * kRunWidth; ++i) {
        const int row = i / kRunWidth, column = i % kRunWidth;
        runs[row][column] = accumulators[row / 2][4 * part + column / 2][row % 2 * 2 + column % 2];
      }
      visit(32 * part + quad_lane() * kRunWidth, runs);
    }
  }

  // To the channels from `first` up to `end`. A negative pixel is skipped.
  template <class Epilogue>
  __device__ void deliver(const Epilogue& epilogue, int first, int end, const int (&pixels)[kRows]) const {
    for_each_run([&](int column, AccumulatorRun(&runs)[kRows]) {
      if (first + column < end) epilogue.store(first + column, min(kRunWidth, end - first - column), pixels, runs);
    });
  }

  Accumulator<T> accumulators[kRows / 2][kColumns / 8][4] = {};
};

}  // namespace trtconv::gemm
