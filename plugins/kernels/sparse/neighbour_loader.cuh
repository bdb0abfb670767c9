// The main loop's loader for sparse convolutions: A(row, tap) is the input row that the neighbour map names, or zero.
#pragma once

#include "kernels/gemm/loader.cuh"
#include "kernels/sparse/neighbours.cuh"

namespace trtconv::sparse {

// The producers' instructions set the loop's pace. So the usual layer, with one input and a plain map, has a loader
// of its own, which is a fifth faster.
template <class T, bool kPlain>
struct NeighbourLoader : gemm::LoaderBase<T> {
  static constexpr bool kRowsOnDevice = true;
  static constexpr bool kSkipsTaps = true;
  static constexpr int kNarrowestTile = kPlain ? 32 : 64;
  static constexpr int kWidestTile = kPlain && sizeof(T) == 2 ? 256 : 128;

  NeighbourLoader(const Neighbours& neighbours, bool skips_taps) : n(neighbours), skips_taps(skips_taps && n.masks) {}

  __device__ int rows() const { return n.count(); }
  __device__ int output_pixel(int row) const { return n.output_row(row); }
  __device__ uint32_t taps_of(int row) const {
    if (!skips_taps) return 0;
    uint32_t taps = 0;
#pragma unroll
    for (int i = 0; i < gemm::kTileRows; i += kMaskRows) taps |= __ldg(n.masks + min(row + i, rows() - 1));
    return taps & (1u << n.taps) - 1;
  }

  class Cursor {
   public:
    __device__ Cursor(const NeighbourLoader& loader, const gemm::WorkTile& work, const gemm::KSlice& first)
        : n_(loader.n) {
      const int last = loader.rows() - 1;
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) rows_[i] = min(work.first_row + gemm::thread_row(i), last);
      // Reading the tile's whole part of the map at once brings it into L1. Otherwise each step would wait for L2.
      // The compiler would drop loads that nothing uses, so they are masked with a zero that it cannot see.
      constexpr int kSectors = gemm::kTileRows / 8;
      uint32_t seen = 0;
#pragma unroll 2
      for (int i = threadIdx.x % gemm::kThreads; i < min(n_.height(), 64) * kSectors; i += gemm::kThreads)
        seen |= __ldg(n_.map + (i / kSectors * n_.count.capacity + min(work.first_row + i % kSectors * 8, last)));
      limit_ = n_.input_rows | (seen & loader.zero);
      prefetch(first);
    }

    template <int, class Writer>
    __device__ void fetch(const gemm::KSlice& slice, const gemm::KSlice& next, const Writer& writer) {
      uint32_t sources[gemm::kRowsPerThread];
      bool real[gemm::kRowsPerThread];
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) sources[i] = entries_[i];
      if (!kPlain && n_.lines) {
#pragma unroll
        for (uint32_t& source : sources) source = row_in_line(source, n_.bit_of(slice.tap));
      }
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) real[i] = sources[i] < limit_;
      prefetch(next);
      if constexpr (kPlain) {
#pragma unroll
        for (uint32_t& source : sources) source = source * n_.pitches[0] + slice.vector;
        writer.template copy_rows<gemm::Cache::kL2Only>(Vectors{n_}, sources, real, slice.channels);
      } else {
        writer.template copy_rows<gemm::Cache::kL2Only>(Rows{n_.column(slice.vector)}, sources, real, slice.channels);
      }
    }

   private:
    struct Vectors {
      __device__ const T* address(uint32_t index) const { return n.vector_of_first<T>(index); }

      const Neighbours& n;
    };
    struct Rows {
      __device__ const T* address(uint32_t row) const { return reinterpret_cast<const T*>(column.address(row)); }

      Neighbours::Column column;
    };

    __device__ uint32_t entry(uint32_t tap, uint32_t row) const {
      if constexpr (kPlain) return __ldg(n_.map + (tap * n_.count.capacity + row));
      n_.read_entry(true, n_.offset_of(tap) + row, row);
      return row;
    }
    __device__ void prefetch(const gemm::KSlice& slice) {
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) entries_[i] = entry(slice.tap, rows_[i]);
    }

    const Neighbours& n_;
    uint32_t limit_, rows_[gemm::kRowsPerThread], entries_[gemm::kRowsPerThread];
  };

  Neighbours n;
  bool skips_taps;
  uint32_t zero = 0;
};

}  // namespace trtconv::sparse
