// A sparse convolution's input rows and map, on the device.
#pragma once

#include "kernels/sites.cuh"
#include "kernels/sparse/gather.h"
#include "kernels/vector.cuh"

namespace trtconv::sparse {

constexpr uint32_t kAbsent = ~0u;

// The row that a line's word gives one tap. `bit` is 1, 2 or 4.
__device__ inline uint32_t row_in_line(uint32_t word, uint32_t bit) {
  const uint32_t before = word & bit - 1;
  return word & bit ? (word >> kLineTaps) + before - before / 2 : kAbsent;
}

// Maps and orders are tensors of the graph, so nothing in them is trusted.
struct Neighbours {
  // The features are staged, so their padding is zero.
  Neighbours(const Gather& gather, int taps)
      : count(gather.count, gather.rows().value()),
        pitches{pitch_of(gather.features), gather.joined ? pitch_of(gather.joined) : 0},
        input_rows(static_cast<uint32_t>(gather.features.size(0))),
        map(gather.map.as<uint32_t>()),
        taps(taps),
        lines(gather.lines),
        columns_{{gather.features.as<char>(), pitches[0] * uint32_t{kVectorBytes}},
                 {gather.joined ? gather.joined.as<char>() - pitches[0] * kVectorBytes : nullptr,
                  pitches[1] * uint32_t{kVectorBytes}}},
        lines_per_tap_(lines ? 0x2aaaaaab : 0x80000000) {
    if (lines) masks = map + taps / kLineTaps * count.capacity;
    if (gather.order) use_order(gather.order.as<uint32_t>());
  }

  void use_order(const uint32_t* order) {
    map = order, rows = order + taps * count.capacity, masks = rows + count.capacity;
  }

  __host__ __device__ int row_vectors() const { return pitches[0] + pitches[1]; }
  // The map's rows of entries.
  __device__ int height() const { return map ? line_of(taps) : 0; }
  // Where a tap's entries start in the map.
  __device__ uint32_t offset_of(uint32_t tap) const { return line_of(tap) * count.capacity; }
  // Only in a map of lines.
  __device__ uint32_t bit_of(uint32_t tap) const { return 1 << tap - kLineTaps * line_of(tap); }
  // Leaves `value` as it is without a map. It takes no branch.
  __device__ void read_entry(bool wanted, uint32_t index, uint32_t& value) const {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2]; }"
                 : "+r"(value)
                 : "r"(int{wanted && map}), "l"(map + index));
  }
  // Of a column of the map.
  __device__ int output_row(int place) const { return rows ? min(__ldg(rows + place), count.capacity - 1u) : place; }

  template <class T>
  __device__ const T* vector_of_first(uint32_t index) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const uint4*>(columns_[0].first) + index);
  }
  // One vector of every row.
  struct Column {
    __device__ const char* address(uint32_t row) const { return first + uint64_t{row} * row_bytes; }

    const char* first;
    uint32_t row_bytes;
  };
  __device__ Column column(int vector) const {
    const bool second = vector >= pitches[0];
    return {(second ? columns_[1].first : columns_[0].first) + static_cast<uint32_t>(vector) * kVectorBytes,
            second ? columns_[1].row_bytes : columns_[0].row_bytes};
  }

  RowCount count;
  int pitches[2];  // In vectors.
  uint32_t input_rows;
  const uint32_t *map, *rows = nullptr, *masks = nullptr;
  int taps;
  bool lines;

 private:
  static int pitch_of(const Tensor& rows) {
    return static_cast<int>(padded_channels(rows.size(1)) * size_of(rows.type) / kVectorBytes);
  }
  __device__ uint32_t line_of(uint32_t tap) const { return __umulhi(2 * tap, lines_per_tap_); }

  Column columns_[2];       // Where each input's vector 0 would be.
  uint32_t lines_per_tap_;  // In units of 2^-31.
};

}  // namespace trtconv::sparse
