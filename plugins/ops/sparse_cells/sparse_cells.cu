// The output sites of a layer on a bounded grid, sorted by cell, and the bitmap in which maps find them.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/cell_bitmap.cuh"
#include "kernels/site_proposals.cuh"

namespace trtconv {

constexpr int kRankThreads = 256, kMostRankBlocks = 1024;

struct SortedSites {
  __device__ void set_count(int rows) const {
    *count = min(rows, sites.count.capacity), *overflow = rows > sites.count.capacity ? rows : 0;
  }

  CellBitmap bitmap;
  Sites sites;
  int *count, *overflow;
};

// Each block has `share` words.
__global__ __launch_bounds__(kRankThreads) void count_cells(const CellBitmap bitmap, int share, int* counts) {
  using Reduce = cub::BlockReduce<int, kRankThreads>;
  __shared__ typename Reduce::TempStorage storage;
  pdl_wait();
  const int end = min((blockIdx.x + 1) * share, bitmap.grid.words);
  int sum = 0;
  for (int word = blockIdx.x * share + threadIdx.x; word < end; word += kRankThreads)
    sum += __popc(bitmap.words[word].bits);
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) counts[blockIdx.x] = sum;
}

// Gives each word its first row, and writes the sites. The block shares those evenly, since full words come together.
__global__ __launch_bounds__(kRankThreads) void rank_cells(const SortedSites out, const RasterOrder raster, int share,
                                                           const int* counts) {
  using Scan = cub::BlockScan<int, kRankThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __shared__ CellWord held[kRankThreads];
  pdl_wait();
  const bool is_last = blockIdx.x == gridDim.x - 1;
  if (!is_last && counts[blockIdx.x] == 0) return;
  int earlier = 0, before;
  for (int block = threadIdx.x; block < blockIdx.x; block += kRankThreads) earlier += counts[block];
  Scan(storage).ExclusiveSum(earlier, earlier, before);
  const int end = min((blockIdx.x + 1) * share, out.bitmap.grid.words);
  for (int first = blockIdx.x * share; first < end; first += kRankThreads) {
    const int word = first + threadIdx.x;
    const uint32_t bits = word < end ? out.bitmap.words[word].bits : 0;
    int rank, found;
    __syncthreads();
    Scan(storage).ExclusiveSum(__popc(bits), rank, found);
    held[threadIdx.x] = {bits, rank};
    if (bits) out.bitmap.words[word].first_row = before + rank;
    __syncthreads();
    for (int row = threadIdx.x; row < min(found, out.sites.count.capacity - before); row += kRankThreads) {
      int at = 0, bit = 0;
#pragma unroll
      for (int step = kRankThreads / 2; step > 0; step /= 2) at += held[at + step].first_row <= row ? step : 0;
      const CellWord own = held[at];
#pragma unroll
      for (int step = 16; step > 0; step /= 2) bit += own.row_of(bit + step) <= row ? step : 0;
      const Pixel cell = raster((first + at) * 32 + bit);
      out.sites.store(before + row, {cell.image, {cell.at[0], cell.at[1], cell.at[2]}});
    }
    before += found;
  }
  if (is_last && threadIdx.x == 0) out.set_count(before);
}

// For the whole warp. Lanes with one word share an atomic, since those on one address take turns.
__device__ void mark_cell(CellWord* words, int cell) {
  uint32_t bits = 1u << (cell & 31);
#if __CUDA_ARCH__ >= 800
  const uint32_t marking = __ballot_sync(~0u, cell >= 0);
  if (cell < 0) return;
  const uint32_t peers = __match_any_sync(marking, cell / 32);
  if (peers & peers - 1) bits = __reduce_or_sync(peers, bits);
  if (threadIdx.x % 32 != __ffs(peers) - 1) return;
#endif
  if (cell >= 0) atomicOr(&words[cell / 32].bits, bits);
}

void mark_and_rank(const SortedSites& out, const Proposals& proposals, int* counts, cudaStream_t stream) {
  const CellBitmap bitmap = out.bitmap;
  // A warp takes the same proposal of 32 rows.
  const Divisor per_row(proposals.per_row);
  const RowCount rows = proposals.inputs.count;
  for_each_counted(
      int64_t{ceil_div(rows.capacity, 32)} * 32 * per_row.value(), stream,
      [=] __device__ { return ceil_div(rows(), 32) * 32 * per_row.value(); },
      [=] __device__(int index) {
        const Divisor::Result warp = per_row.divide(index / 32);
        const int row = warp.quotient * 32 + index % 32;
        Site site;
        const bool real = row < rows() && proposals.propose(row * per_row.value() + warp.remainder, site);
        mark_cell(bitmap.words, real ? bitmap.grid.cell_of(site) : -1);
      },
      kOneWave);
  const int share = ceil_div(bitmap.grid.words, kMostRankBlocks * kRankThreads) * kRankThreads;
  const Grid grid = {block_count(bitmap.grid.words, share), kRankThreads};
  launch_kernel(count_cells, grid, stream, bitmap, share, counts);
  launch_kernel(rank_cells, grid, stream, out, RasterOrder(bitmap.grid.sizes), share, counts);
}

// Sites that are sorted already have their rows, so nothing is counted.
void mark_sorted(const SortedSites& out, const Sites& inputs, cudaStream_t stream) {
  for_each_counted(
      std::max(inputs.count.capacity, 1), stream, [=] __device__ { return max(inputs.count(), 1); },
      [=] __device__(int row) {
        if (row == 0) out.set_count(inputs.count());
        if (row >= inputs.count()) return;
        const Site site = inputs(row);
        const int cell = out.bitmap.grid.cell_of(site), previous = row ? out.bitmap.grid.cell_of(inputs(row - 1)) : -1;
        if (row < out.sites.count.capacity) out.sites.store(row, site);
        if (cell < 0) return;
        atomicOr(&out.bitmap.words[cell / 32].bits, 1u << cell % 32);
        if (previous >> 5 != cell >> 5) out.bitmap.words[cell / 32].first_row = row;
      },
      kOneWave);
}

namespace {

enum Input { kCoordinates, kCount };

class SparseCells final : public Operator {
 public:
  explicit SparseCells(const Attributes& attributes)
      : window_(attributes),
        grid_(attributes, window_.rank),
        capacity_(attributes.integer("capacity", 0, 1 << 27)),
        is_sorted_(attributes.flag("is_sorted")) {
    const auto& g = window_.geometry;
    const bool moves = g.stride[0] > 1 || g.stride[1] > 1 || g.stride[2] > 1 || g.pad[0] || g.pad[1] || g.pad[2];
    require(!is_sorted_ || (g.taps() == 1 && !moves), "sorted sites have no window");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_sites(in[kCoordinates], in[kCount], window_.rank);
    return {{capacity_ ? Dim(capacity_) : in[kCoordinates].shape[0], window_.rank + 1}, {grid_.words, 2}, {1}, {1}};
  }

  size_t workspace_bytes(const Call&) const override { return kMostRankBlocks * sizeof(int); }

  void launch(const Call& call) const override {
    const Tensors& out = call.outputs;
    const Sites inputs(call.inputs[kCoordinates], call.inputs[kCount]);
    const SortedSites sorted = {{grid_, out[1].as<CellWord>()}, {out[0], {}}, out[2].as<int>(), out[3].as<int>()};
    fill_ints(out[1].as<int>(), out[1].volume(), 0, call.stream);
    if (is_sorted_) return mark_sorted(sorted, inputs, call.stream);
    mark_and_rank(sorted, {inputs, window_.geometry, /*bounded=*/true, window_.transposed},
                  Scratch(call).take<int>(kMostRankBlocks), call.stream);
  }

 private:
  SiteWindow window_;
  CellGrid grid_;
  int capacity_;
  bool is_sorted_;
};

}  // namespace

OperatorSpec sparse_cells_spec() {
  return {"TrtconvSparseCells",
          /*version=*/1,
          /*types=*/{},
          {{"coordinates", Role::kIndices}, {"count", Role::kIndices, true}},
          {{"output", Role::kIndices},
           {"cells", Role::kIndices},
           {"output_count", Role::kIndices},
           {"overflow", Role::kIndices}},
          {"kernel_shape",
           "strides",
           "pads",
           "dilations",
           "spatial_shape",
           {"batch_size", 1},
           {"capacity", 0},
           {"transposed", 0},
           {"is_sorted", 0}},
          make_operator<SparseCells>};
}

}  // namespace trtconv
