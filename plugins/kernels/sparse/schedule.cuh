// How the gathering kernel divides a sparse layer, and the warp that deals out the parts.
//
// K is the vectors of all taps in a row, as the weights store them. A *slice* is four of them, one for each lane of a
// quad. A *unit* is the fewest whole taps that fill whole slices, so no width of the input is padded. A tile goes
// through the units in which one of its rows has a neighbour, and a *step* is the few slices that share a stage.
#pragma once

#include "kernels/any_lane.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/sparse/neighbours.cuh"
#include "kernels/sparse/stages.cuh"

namespace trtconv::sparse {

using gemm::kQuadLanes;

constexpr int kSliceBytes = kQuadLanes * kVectorBytes, kMostSlices = 4;

struct Problem : Neighbours {
  Problem(const Neighbours& neighbours, const Tensor& weight)
      : Neighbours(neighbours),
        weights(weight.as<uint4>()),
        columns(static_cast<int>(weight.size(0))),
        unit_taps(row_vectors() % 4 == 0   ? 1
                  : row_vectors() % 2 == 0 ? 2
                                           : 4),
        units(ceil_div(taps, unit_taps)),
        tap_vectors(row_vectors()),
        unit_slices(unit_taps * row_vectors() / kQuadLanes) {}

  __host__ __device__ int slices() const { return units * unit_slices.value(); }
  // Of one column of the weights.
  __host__ __device__ int vectors() const { return taps * row_vectors(); }

  // Tiles are as equal as whole waves of blocks allow.
  __device__ int tile_rows(int rows) const {
    const int groups = max(ceil_div(rows, group_rows), 1), tiles = ceil_div(groups, tile_groups) * column_tiles;
    return ceil_div(groups, ceil_div(tiles, blocks) * blocks / column_tiles) * group_rows;
  }

  const uint4* weights;
  int columns, unit_taps, units;
  Divisor tap_vectors, unit_slices;

  int group_rows, tile_groups;  // A group of rows is what one warp multiplies, or with wgmma four.
  int column_tiles, blocks, zero = 0;
  int* tickets = nullptr;  // Counts the tiles that blocks have taken after their first.
};

// Where one lane of each quad loads its vector of a slice.
struct alignas(16) Source {
  const char* first;   // In row 0.
  uint32_t row_bytes;  // For a map of lines, the low bits hold the tap's bit.
  uint32_t rows;       // None past the end of K.
};

// All that the other warps need to know of a step.
struct alignas(16) Step {
  Source sources[kMostSlices][kQuadLanes];
  uint32_t map_offsets[kQuadLanes][kMostSlices];
  uint32_t weights[kMostSlices];  // Where each slice starts among the staged ones, in vectors.
  struct alignas(16) Rows {
    int first, end;    // There are no more steps if the end is 0.
    int first_column;  // Negative unless this is the tile's last step.
  } rows;
  uint32_t busy;  // A bit for each `kMaskRows` rows that have a neighbour in it.
};

constexpr int kSteps = 8;

// The warp that takes the block's tiles, and lists their steps ahead of the others.
template <int kColumns, int kSlices>
class Scheduler {
 public:
  __device__ Scheduler(const Problem& problem, const StageRing<kSteps>& ring, Step* steps)
      : p_(problem), ring_(ring), steps_(steps) {}

  __device__ void run() {
    const int rows = p_.count();
    const int tile_rows = p_.tile_rows(rows), row_tiles = ceil_div(rows, tile_rows),
              items = row_tiles * p_.column_tiles;
    for (int item = blockIdx.x; item < items; item = next_item(items)) {
      // An order ends with the rows that have the most taps, and the longest tiles should start first.
      const int first_row = (row_tiles - 1 - item / p_.column_tiles) * tile_rows;
      list({first_row, min(first_row + tile_rows, rows), item % p_.column_tiles * kColumns});
    }
    // The consumers look two steps ahead.
#pragma unroll 1
    for (int i = 0; i < 2; ++i) publish(p_.slices(), {}, 0, true);
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ int next_item(int items) const {
    if (items <= gridDim.x) return items;
    return gridDim.x + __shfl_sync(~0u, lane() == 0 ? atomicAdd(p_.tickets, 1) : 0, 0);
  }

  __device__ void list(const Step::Rows& tile) {
    const int own_row = tile.first + lane() * kMaskRows;
    uint32_t own_taps = own_row < tile.end ? ~0u : 0;
    int units = p_.units, listed = 0;
    if (p_.masks) {
      if (own_taps) own_taps = __ldg(p_.masks + own_row);
      const uint32_t taps = any_lane(own_taps) >> min(lane() * p_.unit_taps, 31) & (1u << p_.unit_taps) - 1;
      const uint32_t wanted = __ballot_sync(~0u, lane() < p_.units && taps);
      units = __popc(wanted), listed = __fns(wanted, 0, lane() + 1);
    }
    const int slices = units * p_.unit_slices.value(), slot = lane() / kQuadLanes;
#pragma unroll 1
    for (int first = 0; first == 0 || first < slices; first += kSlices) {
      const auto [number, within] = p_.unit_slices.divide(first + slot);
      const int unit = p_.masks ? __shfl_sync(~0u, listed, number % 32) : number;
      const bool exists = slot < kSlices && first + slot < slices;
      publish(exists ? unit * p_.unit_slices.value() + within : p_.slices(), tile, own_taps, first + kSlices >= slices);
    }
  }

  // Each quad has a slice. The one after the last is empty.
  __device__ void publish(int slice, Step::Rows tile, uint32_t own_taps, bool is_last) {
    const int slot = lane() / kQuadLanes, quad_lane = gemm::quad_lane();
    const auto [tap, vector] = p_.tap_vectors.divide(slice * kQuadLanes + quad_lane);
    const bool real = tap < p_.taps;
    const uint32_t busy = __ballot_sync(~0u, own_taps & any_lane(real ? 1u << tap % 32 : 0));
    const Neighbours::Column column = p_.column(vector);
    ring_.wait_until_free(number_);
    Step& step = steps_[number_ % kSteps];
    if (slot < kMostSlices) {
      step.sources[slot][quad_lane] = {column.first, column.row_bytes | (p_.lines ? p_.bit_of(tap) : 0),
                                       real ? p_.input_rows : 0};
      step.map_offsets[quad_lane][slot] = real ? p_.offset_of(tap) : 0;
      if (quad_lane == 0) step.weights[slot] = (tile.first_column * (p_.slices() + 1) + slice * kColumns) * kQuadLanes;
    }
    if (!is_last) tile.first_column = -1;
    if (lane() == 0) step.rows = tile, step.busy = busy;
    ring_.mark_full(number_++);
  }

  const Problem& p_;
  StageRing<kSteps> ring_;
  Step* steps_;
  uint32_t number_ = 0;
};

}  // namespace trtconv::sparse
