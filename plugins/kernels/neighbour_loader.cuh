// The loader of sparse convolutions: A(row, tap) is the input row that the neighbour map names, or zero.
#pragma once

#include "core/rows.h"
#include "kernels/feature_map.cuh"
#include "kernels/gemm/loader.cuh"
#include "kernels/row_order.h"
#include "kernels/sites.cuh"

namespace trtconv {

template <class T>
struct NeighbourLoader : gemm::LoaderBase<T> {
  static constexpr bool kRowsOnDevice = true;
  static constexpr bool kSkipsTaps = true;
  static constexpr int kWidestTile = sizeof(T) == 2 ? 256 : 128;

  NeighbourLoader(const Tensor& features, const Tensor& map, const Tensor& count)
      : input(features),
        map(map.as<int>()),
        count(count, map.size(1)),
        taps(static_cast<int>(map.size(0))),
        input_rows(static_cast<uint32_t>(features.size(0))) {}

  __device__ int rows() const { return count(); }
  // An order is a tensor of the graph, so it is not trusted.
  __device__ int output_pixel(int row) const {
    return is_sorted ? min(static_cast<uint32_t>(entry(taps, row)), count.capacity - 1u) : row;
  }
  __device__ uint32_t taps_of(int row) const { return is_sorted ? entry(taps + 1, row) & (1u << taps) - 1 : 0; }

  class Cursor {
   public:
    __device__ Cursor(const NeighbourLoader& loader, const gemm::WorkTile& work, const gemm::KSlice& first)
        : loader_(loader) {
      const int last = loader.rows() - 1;
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) rows_[i] = min(work.first_row + gemm::thread_row(i), last);
      // Reading the tile's whole part of the map at once brings it into L1. Otherwise each step would wait for L2.
      // The compiler would drop loads that nothing uses, so they are masked with a zero that it cannot see.
      constexpr int kSectors = gemm::kTileRows / 8;
      uint32_t seen = 0;
#pragma unroll 2
      for (int i = threadIdx.x % gemm::kThreads; i < min(loader.taps, 64) * kSectors; i += gemm::kThreads)
        seen |= loader.entry(i / kSectors, min(work.first_row + i % kSectors * 8, last));
      limit_ = loader.input_rows | (seen & loader.zero);
      prefetch(first);
    }

    template <int, class Writer>
    __device__ void fetch(const gemm::KSlice& slice, const gemm::KSlice& next, const Writer& writer) {
      uint32_t vectors[gemm::kRowsPerThread];
      bool real[gemm::kRowsPerThread];
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i)
        vectors[i] = sources_[i] * loader_.input.pitch + slice.vector, real[i] = sources_[i] < limit_;
      prefetch(next);
      writer.template copy_rows<gemm::Cache::kL2Only>(loader_.input, vectors, real, slice.channels);
    }

   private:
    __device__ void prefetch(const gemm::KSlice& slice) {
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) sources_[i] = loader_.entry(slice.tap, rows_[i]);
    }

    const NeighbourLoader& loader_;
    uint32_t limit_, rows_[gemm::kRowsPerThread], sources_[gemm::kRowsPerThread];
  };

  __device__ int entry(uint32_t tap, uint32_t row) const { return __ldg(map + (tap * count.capacity + row)); }

  VectorMap<T> input;
  const int* map;
  RowCount count;
  int taps;
  uint32_t input_rows, zero = 0;
  bool is_sorted = false;  // Whether `map` is an order, as `order_rows` writes it.
};

inline void check_gather(const Tensor& features, const Tensor& map, const Tensor& count, const Tensor& weight,
                         const Tensor& order) {
  check_rows(features, count);
  map.require_rank(2);
  weight.require_rank(3);
  const Dim entries = map.shape.volume();
  require(weight.volume() > 0 && weight.volume() <= INT32_MAX && (!entries.known() || entries.value() <= INT32_MAX),
          "weight is empty, or it or the map has 2^31 elements or more");
  if (!order) return;
  order.require_shape(map.shape.with(0, map.shape[0] + 2));
  require(weight.size(1) <= kMostSortedTaps && (!entries.known() || order.shape.volume().value() <= INT32_MAX),
          "the map is too large for an order");
}

}  // namespace trtconv
