// The output sites of a strided sparse layer, in the order in which the input's rows first reach them.
#include "core/rows.h"
#include "kernels/compaction.cuh"
#include "kernels/four_axes.h"
#include "kernels/site_proposals.cuh"
#include "kernels/site_table.cuh"

namespace trtconv {

// A bit for each proposal, which says whether it is the first of its site.
struct Firsts {
  Firsts(Scratch& scratch, int64_t proposals)
      : words(ceil_div<int64_t>(proposals, 32)),
        bits(scratch.take<uint32_t>(words)),
        before(scratch.take<int>(words)) {}

  __device__ void flip(uint32_t number) const { atomicXor(bits + number / 32, 1u << number % 32); }
  __device__ bool has(uint32_t number) const { return bits[number / 32] >> number % 32 & 1; }
  __device__ int rank(uint32_t number) const {
    return before[number / 32] + __popc(bits[number / 32] & ((1u << number % 32) - 1));
  }

  uint32_t words;
  uint32_t* bits;
  int* before;  // How many bits the earlier words have.
};

struct SiteBuffers {
  SiteBuffers(Scratch& scratch, const Proposals& proposals)
      : table(scratch, proposals.inputs.count, proposals.per_row),
        firsts(scratch, proposals.capacity()),
        counts(scratch.take<int>(compaction_counts(firsts.words))) {}

  SiteTable table;
  Firsts firsts;
  int* counts;
};

void find_sites(const Call& call, const Proposals& proposals) {
  Scratch scratch(call);
  const SiteBuffers buffers(scratch, proposals);
  const SiteTable table = buffers.table;
  const Firsts firsts = buffers.firsts;
  const Sites outputs(call.outputs[0], {});
  int *count = call.outputs[1].as<int>(), *overflow = call.outputs[2].as<int>();
  const auto numbers = [=] __device__ { return proposals.count(); };
  for_each_counted(
      table.capacity(), call.stream, [=] __device__ { return max(table.size(), firsts.words); },
      [=] __device__(uint32_t index) {
        table.clear(index);
        if (index < firsts.words) firsts.bits[index] = 0;
      },
      kOneWave);
  // A proposal that takes the lead flips its bit. The one that displaces it flips it too, in either order.
  for_each_counted(
      proposals.capacity(), call.stream, numbers,
      [=] __device__(uint32_t number) {
        Site site;
        if (!proposals.propose(number, site)) return;
        const uint32_t leader = table.insert<true>(site, number, proposals);
        if (leader < number) return;
        firsts.flip(number);
        if (leader != SiteTable::kNone) firsts.flip(leader);
      },
      4 * kOneWave);
  compact(
      firsts.words, buffers.counts, call.stream, [=] __device__(int word) { return __popc(firsts.bits[word]); },
      [=] __device__(int word, int, int rows) { firsts.before[word] = rows; },
      [=] __device__(int rows) {
        *count = min(rows, outputs.count.capacity), *overflow = rows > outputs.count.capacity ? rows : 0;
      });
  for_each_counted(
      proposals.capacity(), call.stream, numbers,
      [=] __device__(uint32_t number) {
        if (!firsts.has(number)) return;
        const Site site = proposals(number);
        if (const int row = firsts.rank(number); row < outputs.count.capacity) outputs.store(row, site);
      },
      kOneWave);
}

namespace {

enum Input { kCoordinates, kCount, kLike };

class SparseSites final : public Operator {
 public:
  explicit SparseSites(const Attributes& attributes)
      : bounded_(attributes.choice("rule", {"minkowski", "spconv"})),
        window_(attributes),
        capacity_(attributes.integer("capacity", 0, 1 << 27)) {
    for (int axis = 0; axis < 3; ++axis) {
      require(bounded_ || window_.transposed || (window_.geometry.kernel[axis] == 1 && window_.geometry.pad[axis] == 0),
              "by MinkowskiEngine's rule the sites follow from the strides alone");
    }
  }

  // The rows can grow only by spconv's rule, or transposed. `like` is the network's input.
  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_sites(in[kCoordinates], in[kCount], window_.rank);
    in[kLike].require_rank(2);
    const Dim rows = capacity_                          ? Dim(capacity_)
                     : !bounded_ && !window_.transposed ? in[kCoordinates].shape[0]
                                                        : in[in[kLike] ? kLike : kCoordinates].shape[0] * 2;
    return {{rows, window_.rank + 1}, {1}, {1}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    SiteBuffers(scratch, proposals(call));
    return scratch.used();
  }

  void launch(const Call& call) const override { find_sites(call, proposals(call)); }

 private:
  Proposals proposals(const Call& call) const {
    return {Sites(call.inputs[kCoordinates], call.inputs[kCount]), window_.geometry, bounded_, window_.transposed};
  }

  bool bounded_;
  SiteWindow window_;
  int capacity_;
};

}  // namespace

OperatorSpec sparse_sites_spec() {
  return {"TrtconvSparseSites",
          // 2 added `transposed`, and `batch_size`, which only the builder reads. 3 lets any rule have a `capacity`.
          /*version=*/3,
          /*types=*/{},
          {{"coordinates", Role::kIndices}, {"count", Role::kIndices, true}, {"like", Role::kIndices, true}},
          {{"output", Role::kIndices}, {"output_count", Role::kIndices}, {"overflow", Role::kIndices}},
          {"kernel_shape",
           "strides",
           "pads",
           "dilations",
           "spatial_shape",
           {"rule", "spconv"},
           {"capacity", 0},
           {"transposed", 0},
           {"batch_size", 0}},
          [](const Attributes& attributes) { return sites_of_any_rank(attributes, make_operator<SparseSites>); }};
}

}  // namespace trtconv
