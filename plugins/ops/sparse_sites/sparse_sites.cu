// The output sites of a strided sparse layer, in the order in which the input's rows first reach them.
#include "core/rows.h"
#include "kernels/compaction.cuh"
#include "kernels/pixel_order.cuh"
#include "kernels/sites.cuh"

namespace trtconv {

// An input row proposes the outputs whose windows may hold it, from the last backwards. Proposals are numbered by row.
struct Proposals {
  Proposals(const Sites& inputs, const WindowGeometry& g, bool bounded) : inputs(inputs), g(g), bounded(bounded) {
    int counts[3];
    for (int axis = 0; axis < 3; ++axis) {
      counts[axis] = static_cast<int>(
          std::min<int64_t>(int64_t{g.kernel[axis] - 1} * g.dilation[axis] / g.stride[axis] + 1, 1 << 10));
      strides[axis] = Divisor(g.stride[axis]), dilations[axis] = Divisor(g.dilation[axis]);
    }
    per_row = counts[0] * counts[1] * counts[2];
    order = RasterOrder(counts);
  }

  // By MinkowskiEngine's rule, which is not `bounded`, a site keeps the input's units.
  __device__ bool propose(int number, Site& site) const {
    const Pixel choice = order(number);  // Its "image" is the row.
    site = inputs(choice.image);
    bool real = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t padded = static_cast<uint32_t>(site.at[axis]) + g.pad[axis];
      const uint32_t output = static_cast<uint32_t>(floor_divide(padded, strides[axis])) - choice.at[axis];
      const auto [tap, between] = dilations[axis].divide(padded - output * g.stride[axis]);
      real &= !bounded || (between == 0 && tap < g.kernel[axis] && output < g.output[axis]);
      site.at[axis] = bounded ? output : output * g.stride[axis];
    }
    return real;
  }
  __device__ Site operator()(int number) const {
    Site site;
    propose(number, site);
    return site;
  }

  Sites inputs;
  WindowGeometry g;
  bool bounded;
  int per_row;
  RasterOrder order;
  Divisor strides[3], dilations[3];
};

struct SiteBuffers {
  SiteBuffers(Scratch& scratch, const Proposals& proposals)
      : capacity(int64_t{proposals.inputs.count.capacity} * proposals.per_row),
        table(scratch, proposals.inputs.count, proposals.per_row),
        slots(scratch.take<int>(capacity)),
        counts(scratch.take<int>(compaction_counts(capacity))) {}

  int64_t capacity;
  SiteTable table;
  int *slots, *counts;
};

void find_sites(const Call& call, const Proposals& proposals) {
  Scratch scratch(call);
  const SiteBuffers buffers(scratch, proposals);
  const SiteTable table = buffers.table;
  const Sites outputs(call.outputs[0], {});
  int *slots = buffers.slots, *count = call.outputs[1].as<int>(), *overflow = call.outputs[2].as<int>();
  table.clear(call.stream);
  for_each_counted(
      buffers.capacity, call.stream, [=] __device__ { return table.numbers(); },
      [=] __device__(int number) {
        Site site;
        slots[number] = proposals.propose(number, site) ? table.insert(site, number, proposals) : -1;
      });
  compact(
      buffers.capacity, buffers.counts, call.stream,
      [=] __device__(int number) -> int {
        return number < table.numbers() && slots[number] >= 0 && table.number_in(slots[number]) == number;
      },
      [=] __device__(int number, int first, int row) {
        if (first && row < outputs.count.capacity) outputs.store(row, proposals(number));
      },
      [=] __device__(int rows) {
        *count = min(rows, outputs.count.capacity), *overflow = rows > outputs.count.capacity ? rows : 0;
      });
}

namespace {

enum Input { kCoordinates, kCount, kLike };

class SparseSites final : public Operator {
 public:
  explicit SparseSites(const Attributes& attributes)
      : bounded_(attributes.choice("rule", {"minkowski", "spconv"})),
        capacity_(attributes.integer("capacity", 0, 1 << 27)) {
    const Window window(attributes);
    rank_ = window.rank();
    Shape output = {1, 1}, sizes = shape_attribute(attributes, "spatial_shape", rank_);
    for (int axis = 0; axis < rank_; ++axis) output.append(sizes[axis]);
    g_ = window.geometry(output, output, shape_attribute(attributes, "kernel_shape", rank_));
    for (int axis = 0; axis < 3; ++axis) {
      require(int64_t{g_.kernel[axis] - 1} * g_.dilation[axis] < (1 << 10), "the kernel reaches too far");
      require(bounded_ || (g_.kernel[axis] == 1 && g_.pad[axis] == 0),
              "by MinkowskiEngine's rule the sites follow from the strides alone");
    }
  }

  // The rows can grow only by spconv's rule. `like` is the network's input.
  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_sites(in[kCoordinates], in[kCount], rank_);
    in[kLike].require_rank(2);
    const Dim rows = !bounded_   ? in[kCoordinates].shape[0]
                     : capacity_ ? Dim(capacity_)
                                 : in[in[kLike] ? kLike : kCoordinates].shape[0] * 2;
    return {{rows, rank_ + 1}, {1}, {1}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    SiteBuffers(scratch, proposals(call));
    return scratch.used();
  }

  void launch(const Call& call) const override { find_sites(call, proposals(call)); }

 private:
  Proposals proposals(const Call& call) const {
    return {Sites(call.inputs[kCoordinates], call.inputs[kCount]), g_, bounded_};
  }

  bool bounded_;
  int capacity_, rank_;
  WindowGeometry g_;
};

}  // namespace

OperatorSpec sparse_sites_spec() {
  return {"TrtconvSparseSites",
          {{"coordinates", Role::kIndices}, {"count", Role::kIndices, true}, {"like", Role::kIndices, true}},
          {{"output", Role::kIndices}, {"output_count", Role::kIndices}, {"overflow", Role::kIndices}},
          {"kernel_shape", "strides", "pads", "dilations", "spatial_shape", "rule", "capacity"},
          make_operator<SparseSites>};
}

}  // namespace trtconv
