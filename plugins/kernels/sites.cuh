// The sites of a sparse tensor on the device, and a hash table that finds them.
#pragma once

#include "core/window.h"
#include "kernels/launching.cuh"
#include "kernels/workspace.h"

namespace trtconv {

// How many rows are real. The count is a tensor of the graph, so it is not trusted.
struct RowCount {
  RowCount(const Tensor& count, int64_t rows) : count(count.as<int>()), capacity(static_cast<int>(rows)) {}

  __device__ int operator()() const { return count ? max(0, min(*count, capacity)) : capacity; }

  const int* count;
  int capacity;
};

// A site in 2D has a depth of 0.
struct Site {
  int image, at[3];

  __device__ bool operator==(const Site& other) const {
    return image == other.image && at[0] == other.at[0] && at[1] == other.at[1] && at[2] == other.at[2];
  }
};

struct Sites {
  Sites(const Tensor& coordinates, const Tensor& count)
      : data(coordinates.as<int>()), flat(coordinates.size(1) == 3), count(count, coordinates.size(0)) {}

  __device__ Site operator()(int row) const {
    if (flat) return {data[3 * row], {0, data[3 * row + 1], data[3 * row + 2]}};
    const int4 site = reinterpret_cast<const int4*>(data)[row];
    return {site.x, {site.y, site.z, site.w}};
  }
  __device__ void store(int row, const Site& site) const {
    if (flat) {
      data[3 * row] = site.image, data[3 * row + 1] = site.at[1], data[3 * row + 2] = site.at[2];
    } else {
      reinterpret_cast<int4*>(data)[row] = {site.image, site.at[0], site.at[1], site.at[2]};
    }
  }

  int* data;
  bool flat;
  RowCount count;
};

// Divides, and rounds down, any int.
__device__ inline int floor_divide(int n, const Divisor& divisor) {
  return n >= 0 ? divisor.divide(n).quotient : ~divisor.divide(~n).quotient;
}

// Maps each site to the lowest of the numbers that were inserted with it, so the order of insertion does not matter.
//
// A slot holds a number, under some bits of its site's hash. `site_of(number)` gives the site back, so coordinates
// have no limits. Neighbours along x get neighbouring slots. Only as many slots are used as the count needs.
class SiteTable {
 public:
  // For `per_row` numbers for each of the rows. The table is at most half full, and each bit of `slack` halves that
  // again. A warp waits for its longest search, and one that finds nothing ends only at an empty slot.
  SiteTable(Scratch& scratch, const RowCount& rows, int64_t per_row, int slack = 0)
      : rows_(rows), per_row_(static_cast<int>(per_row)) {
    require(rows.capacity * per_row <= (1 << 28), "there are too many sites");
    while ((int64_t{1} << number_bits_) <= rows.capacity * per_row) ++number_bits_;
    slack_ = std::min(slack, 29 - number_bits_);
    slots_ = scratch.take<uint32_t>(int64_t{2} << (number_bits_ + slack_));
  }

  void clear(cudaStream_t stream) const {
    const SiteTable table = *this;
    for_each_counted(
        int64_t{1} << (number_bits_ + slack_ - 1), stream, [=] __device__ { return (table.mask() + 1) / 4; },
        [=] __device__(int quad) { reinterpret_cast<uint4*>(table.slots_)[quad] = {kEmpty, kEmpty, kEmpty, kEmpty}; });
  }

  __device__ int numbers() const { return rows_() * per_row_; }
  __device__ uint32_t mask() const { return (4u << (slack_ + 31 - __clz(numbers() | 1))) - 1; }
  __device__ int number_in(int slot) const { return slots_[slot] & number_mask(); }

  // Gives the site's slot.
  template <class SiteOf>
  __device__ int insert(const Site& site, int number, const SiteOf& site_of) const {
    const uint32_t hashed = hash(site), entry = tag(hashed, site) | number, last = mask();
    for (uint32_t slot = (hashed + (site.at[2] & 7)) & last;; slot = (slot + kStride) & last) {
      const uint32_t found = atomicCAS(slots_ + slot, kEmpty, entry);
      if (found == kEmpty) return slot;
      if ((found ^ entry) <= number_mask() && site_of(found & number_mask()) == site) {
        if (entry < found) atomicMin(slots_ + slot, entry);
        return slot;
      }
    }
  }

  // The site's number, or -1. `last` is `mask()`.
  template <class SiteOf>
  __device__ int find(const Site& site, uint32_t last, const SiteOf& site_of) const {
    const uint32_t hashed = hash(site), wanted = tag(hashed, site);
    for (uint32_t slot = (hashed + (site.at[2] & 7)) & last;; slot = (slot + kStride) & last) {
      const uint32_t found = slots_[slot];
      if (found == kEmpty) return -1;
      if ((found ^ wanted) <= number_mask() && site_of(found & number_mask()) == site) return found & number_mask();
    }
  }

 private:
  static constexpr uint32_t kEmpty = ~0u, kStride = 9;

  __device__ static uint32_t hash(const Site& site) {
    uint32_t h = site.image * 0x9e3779b1u + site.at[0] * 0x85ebca77u + site.at[1] * 0xc2b2ae3du +
                 (site.at[2] >> 3) * 0x27d4eb2fu;
    h = (h ^ h >> 15) * 0x2c1b3c6du;
    return h ^ h >> 13;
  }
  __device__ uint32_t number_mask() const { return (1u << number_bits_) - 1; }
  __device__ uint32_t tag(uint32_t hashed, const Site& site) const {
    return (hashed + site.at[2]) * 0x297a2d39u & ~number_mask();
  }

  RowCount rows_;
  int per_row_, number_bits_ = 1, slack_;
  uint32_t* slots_;
};

}  // namespace trtconv
