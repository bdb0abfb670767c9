// The offset convolution as a kernel of its own, which stores a table of samples, and the loader that reads that.
#include "ops/deform_conv_pack/sample_table.cuh"

namespace trtconv {
namespace {

template <class T>
struct StoreSamples {
  template <class Tile>
  __device__ void apply(const NarrowConv<T>& conv, uint32_t memory, int first_row) const {
    const int own_row = threadIdx.x % Tile::kRows, row = first_row + own_row, taps = conv.taps.value();
    const Pixel pixel = conv.pixels(min(row, conv.rows - 1));
    Vector<T>* const entries = table + int64_t{row / gemm::kTileRows} * taps * gemm::kTileRows;
#pragma unroll 1
    for (int tap = threadIdx.x / Tile::kRows; tap < taps; tap += Tile::kThreads / Tile::kRows) {
      entries[table_entry(tap, row % gemm::kTileRows)] =
          maker(pixel, tap, memory + Tile::place(own_row, 0), Tile::kShares, Tile::kShareBytes, maker.bias);
    }
  }

  SampleMaker<T> maker;
  Vector<T>* table;
};

template <class T>
struct StoredSampleLoader : TableLoader<T> {
  class Cursor {
   public:
    __device__ Cursor(const StoredSampleLoader& loader, const gemm::WorkTile& work, const gemm::KSlice& first)
        : loader_(loader),
          entries_(loader.table + int64_t{work.first_row} * loader.taps + gemm::load_group()),
          first_vector_(work.group * loader.group_channels / Vector<T>::kSize) {
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) load(first, i);
    }

    template <int kLoads, class Writer>
    __device__ void fetch(const gemm::KSlice& slice, const gemm::KSlice& next, const Writer& writer) {
      loader_.template blend_rows<kLoads>(first_vector_ + slice.vector, writer, [&](int i) {
        const Vector<T> entry = next_[i];
        load(next, i);
        return entry;
      });
    }

   private:
    __device__ void load(const gemm::KSlice& slice, int i) {
      next_[i] = Vector<T>::load(reinterpret_cast<const T*>(entries_ + table_entry(slice.tap, i * gemm::kLoadGroups)));
    }

    const StoredSampleLoader& loader_;
    const Vector<T>* entries_;
    int first_vector_;
    Vector<T> next_[gemm::kRowsPerThread];
  };

  explicit StoredSampleLoader(const PackLaunch& launch)
      : TableLoader<T>(DeformSampler<T, 2>(launch.deform)),
        table(static_cast<Vector<T>*>(launch.table)),
        taps(launch.deform.window.taps()) {}

  const Vector<T>* table;
  int taps;
};

}  // namespace

void launch_with_stored_samples(const PackLaunch& launch) {
  const DeformConvLaunch& deform = launch.deform;
  dispatch_dtype(HalfTypes{}, deform.input.type, [&](auto element) {
    using T = decltype(element);
    const NarrowConv<T> conv(deform.input, launch.offset_weight, deform.window);
    launch_narrow_conv(conv, ceil_div(conv.rows, kTableRows) * kTableRows,
                       StoreSamples<T>{SampleMaker<T>(launch), static_cast<Vector<T>*>(launch.table)},
                       deform.call.stream);
    run_deform_loader(deform, StoredSampleLoader<T>(launch));
  });
}

double stored_samples_cycles(const PackLaunch& launch) {
  double cycles = 0;
  dispatch_dtype(HalfTypes{}, launch.deform.input.type, [&](auto element) {
    cycles = hopper_cycles(launch.deform, StoredSampleLoader<decltype(element)>(launch));
  });
  return cycles;
}

}  // namespace trtconv
