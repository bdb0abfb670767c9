// The sites of a bounded grid as a bit for each cell. Rows are sorted by cell, so a site's row is the number of bits
// before its own.
#pragma once

#include "kernels/sites.cuh"
#include "kernels/sparse/gather.h"

namespace trtconv {

// From the attributes `batch_size` and `spatial_shape`.
struct CellGrid {
  CellGrid() = default;
  CellGrid(const Attributes& attributes, int rank) : frames(attributes.integer("batch_size", 1)) {
    const Shape shape = shape_attribute(attributes, "spatial_shape", rank);
    for (int axis = 0; axis < rank; ++axis) sizes[3 - rank + axis] = static_cast<int>(shape[axis].value());
    const int64_t cells = (shape.volume() * frames).value();
    require(cells <= INT32_MAX - 64, "the batch's grids have too many cells for a bitmap");
    words = static_cast<int>(cells / 32 + 2);  // A search may read the word after its cell's.
  }

  // The cell at x = 0 in a site's line, or -1 if that is outside.
  __device__ int line_of(const Site& site) const {
    const uint32_t frame = site.image, z = site.at[0], y = site.at[1];
    const bool inside = frame < frames && z < sizes[0] && y < sizes[1];
    return inside ? ((site.image * sizes[0] + site.at[0]) * sizes[1] + site.at[1]) * sizes[2] : -1;
  }
  __device__ int cell_of(const Site& site) const {
    const int line = line_of(site);
    return line >= 0 && static_cast<uint32_t>(site.at[2]) < sizes[2] ? line + site.at[2] : -1;
  }

  int frames = 0, sizes[3] = {1, 1, 1}, words = 0;
};

// Of 32 cells.
struct alignas(8) CellWord {
  __device__ int row_of(int bit) const { return first_row + __popc(bits & (1u << bit) - 1); }

  uint32_t bits;
  int first_row;  // Zero if there are no bits.
};

struct CellBitmap {
  // Or -1.
  __device__ int row_at(const Site& site) const {
    const int cell = grid.cell_of(site);
    const CellWord word = cell >= 0 ? words[cell / 32] : CellWord{};
    return word.bits >> (cell & 31) & 1 ? word.row_of(cell & 31) : -1;
  }

  // The word that a map of lines has for a site and the next two along x.
  __device__ uint32_t line_at(const Site& site) const {
    constexpr int kTaps = sparse::kLineTaps;
    const int line = grid.line_of(site), x = site.at[2], start = max(x, 0);
    const bool inside = line >= 0 && x > -kTaps && x < grid.sizes[2];
    const int cell = inside ? line + start : 0, bit = cell % 32;
    const CellWord own = inside ? words[cell / 32] : CellWord{};
    const CellWord next = bit > 32 - kTaps ? words[cell / 32 + 1] : CellWord{};
    const int length = inside ? min(x + kTaps, grid.sizes[2]) - start : 0;
    const uint32_t found = __funnelshift_r(own.bits, next.bits, bit) & (1u << length) - 1;
    const uint32_t first = own.bits >> bit ? own.row_of(bit) : next.first_row;
    return found ? first << kTaps | found << (start - x) : 0;
  }

  CellGrid grid;
  CellWord* words;
};

}  // namespace trtconv
