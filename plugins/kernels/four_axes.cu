// The sites that share an image and a first coordinate form a volume. A hash table gives each volume a number, which
// the operator for three axes takes for the image. So no coordinate has a limit.
#include "core/rows.h"
#include "kernels/four_axes.h"
#include "kernels/site_table.cuh"

namespace trtconv {
namespace four_axes {

constexpr int kColumns = 5;

bool has_four(const Attributes& attributes) { return attributes.integers("strides", 1).size() == 4; }

// Those of the first axis alone, or of the other three.
Attributes part_of(const Attributes& attributes, bool first) {
  Attributes part = attributes;
  for (const char* name : {"kernel_shape", "strides", "pads", "dilations", "spatial_shape"}) {
    if (!attributes.all().count(name)) continue;
    const Attributes::Ints& all = attributes.integers(name, 0);
    Attributes::Ints kept;
    for (size_t i = 0; i < all.size(); ++i) {
      if ((i % 4 == 0) == first) kept.push_back(all[i]);
    }
    part.set(name, kept);
  }
  return part;
}

// The window along the first axis.
struct Axis {
  explicit Axis(const Attributes& first)
      : taps(first.integer("kernel_shape", 1, 1 << 10)),
        stride(first.integer("strides", 1)),
        pad(shape_attribute(first, "pads", 2, 0)[0].value()),
        dilation(first.integer("dilations", 1)) {
    require(int64_t{taps - 1} * dilation < (1 << 30), "the kernel reaches too far");
  }

  // Where the tap of the window at `at` lies, or else which window has its tap at `at`, if one has.
  __device__ bool reach(int& at, int tap, bool to_tap) const {
    const uint32_t from = at, shift = tap * dilation - pad;
    at = to_tap ? from * stride.value() + shift : floor_divide(from - shift, stride);
    return to_tap || static_cast<uint32_t>(at) * stride.value() == from - shift;
  }

  int taps;
  Divisor stride;
  int pad, dilation;
};

// Each row has `taps` items, which are in the volumes that it reaches.
struct Items {
  enum Step { kStay, kToTap, kToWindow, kRoundDown };

  __device__ int count() const { return rows() * taps.value(); }
  int64_t capacity() const { return int64_t{rows.capacity} * taps.value(); }

  __device__ bool volume(int item, Site& site) const {
    const auto [row, tap] = taps.divide(item);
    site = {data[kColumns * row], {0, 0, data[kColumns * row + 1]}};
    int& at = site.at[2];
    if (step == kRoundDown) at = static_cast<uint32_t>(floor_divide(at, axis.stride)) * axis.stride.value();
    const bool exists = step == kStay || step == kRoundDown || axis.reach(at, tap, step == kToTap);
    return exists && (bound == 0 || static_cast<uint32_t>(at) < bound);
  }
  __device__ Site operator()(int item) const {
    Site site;
    volume(item, site);
    return site;
  }
  // As a site of three axes in this volume.
  __device__ int4 folded(int item, int volume) const {
    const int* at = data + kColumns * taps.divide(item).quotient + 2;
    return {volume, at[0], at[1], at[2]};
  }

  const int* data;
  RowCount rows;
  Axis axis;
  Step step;
  uint32_t bound = 0;  // Of the first coordinate, if there is one.
  Divisor taps = Divisor(step == kToTap || step == kToWindow ? axis.taps : 1);
};

Items items_of(const Tensor& sites, const Tensor& count, const Axis& axis, Items::Step step, int bound = 0) {
  const Items items = {sites.as<int>(), RowCount(count, sites.size(0)), axis, step, static_cast<uint32_t>(bound)};
  require(items.capacity() < (1 << 28), "there are too many sites");
  return items;
}

// Gives each volume the number of its first item.
struct Volumes {
  Volumes(Scratch& scratch, const Items& items) : items(items), table(scratch, items.rows, items.taps.value()) {}

  // Of an item of any list, or -1.
  __device__ int number(const Items& list, int item) const {
    Site site;
    const bool exists = list.volume(item, site);
    int numbers[3];
    table.find_three({site, site, site}, {exists, false, false}, items, numbers);
    return numbers[0];
  }

  Items items;
  SiteTable table;
};

// Writes the items as sites of three axes. One that does not exist gets `nowhere` as its first coordinate.
void fold(const Volumes& volumes, int4* sites, int* count, int nowhere, cudaStream_t stream) {
  const Items items = volumes.items;
  const SiteTable table = volumes.table;
  const auto real = [=] __device__ { return items.count(); };
  for_each_counted(
      table.capacity(), stream, [=] __device__ { return table.size(); },
      [=] __device__(int slot) {
        table.clear(slot);
        if (slot == 0) *count = items.count();
      });
  for_each_counted(items.capacity(), stream, real, [=] __device__(int item) {
    if (Site site; items.volume(item, site)) table.insert<true>(site, item, items);
  });
  for_each_counted(items.capacity(), stream, real, [=] __device__(int item) {
    const int volume = volumes.number(items, item);
    sites[item] = volume < 0 ? int4{volume, nowhere, 0, 0} : items.folded(item, volume);
  });
}

// `sites` has a list of `pitch` rows for each tap.
void fold_by_tap(const Volumes& volumes, const Items& items, int4* sites, int64_t pitch, cudaStream_t stream) {
  for_each_counted(
      items.capacity(), stream, [=] __device__ { return items.count(); },
      [=] __device__(int item) {
        const auto [row, tap] = items.taps.divide(item);
        sites[tap * pitch + row] = items.folded(item, volumes.number(items, item));
      });
}

void unfold(const Items& items, const int4* sites, const RowCount& rows, int* output, cudaStream_t stream) {
  for_each_counted(rows.capacity, stream, rows, [=] __device__(int row) {
    const int4 site = sites[row];
    const Site volume = items(site.x);
    int* at = output + kColumns * row;
    at[0] = volume.image, at[1] = volume.at[2], at[2] = site.y, at[3] = site.z, at[4] = site.w;
  });
}

Tensor indices(const Shape& shape, void* data = nullptr) { return {shape, DataType::kInt32, Layout::kLinear, data}; }

// Checks sites of four axes, and gives a tensor for as many of three.
Tensor as_three(const Tensor& sites, const Tensor& count) {
  check_rows(sites, count);
  sites.require_shape({sites.shape[0], kColumns});
  return indices({sites.shape[0], kColumns - 1});
}

void give_workspace(const Operator& op, Call& call, Scratch& scratch) {
  call.workspace_bytes = op.workspace_bytes(call);
  call.workspace = scratch.take<char>(call.workspace_bytes);
}

// One map of three axes for each tap along the first.
class Map final : public Operator {
 public:
  Map(const Attributes& attributes, MakeOperator make)
      : three_(make(part_of(attributes, false))),
        axis_(part_of(attributes, true)),
        step_(attributes.flag("transposed") ? Items::kToWindow : Items::kToTap) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    Tensors folded = in;
    folded[kInputs] = as_three(in[kInputs], in[kInputCount]);
    folded[kOutputs] = as_three(in[kOutputs], in[kOutputCount]);
    const Shape map = three_->output_shapes(folded)[0];
    require(map[0].value() * axis_.taps <= (1 << 16), "the kernel has too many taps");
    return {map.with(0, map[0] * axis_.taps)};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    plan(call, scratch);
    return scratch.used();
  }

  void launch(const Call& call) const override {
    Scratch scratch(call);
    auto [volumes, outputs, part] = plan(call, scratch);
    int4* sites = part.inputs[kOutputs].as<int4>();
    const int64_t rows = outputs.rows.capacity, taps = call.outputs[0].size(0) / axis_.taps;
    fold(volumes, part.inputs[kInputs].as<int4>(), part.inputs[kInputCount].as<int>(), 0, call.stream);
    fold_by_tap(volumes, outputs, sites, rows, call.stream);
    Members members;
    for (int tap = 0; tap < axis_.taps; ++tap) {
      part.inputs[kOutputs].data = sites + tap * rows;
      part.outputs = {indices({taps, rows}, call.outputs[0].as<int>() + tap * taps * rows)};
      members.push_back({three_.get(), part});
    }
    three_->launch_group(members);
  }

 private:
  enum Input { kInputs, kOutputs, kInputCount, kOutputCount };

  std::tuple<Volumes, Items, Call> plan(const Call& call, Scratch& scratch) const {
    const Tensors& in = call.inputs;
    const Volumes volumes(scratch, items_of(in[kInputs], in[kInputCount], axis_, Items::kStay));
    const Items outputs = items_of(in[kOutputs], in[kOutputCount], axis_, step_);
    Call part = call;
    part.inputs[kInputs] = indices({in[kInputs].shape[0], 4}, scratch.take<int4>(volumes.items.capacity()));
    part.inputs[kOutputs] = indices({in[kOutputs].shape[0], 4}, scratch.take<int4>(outputs.capacity()));
    part.inputs[kInputCount] = indices({1}, scratch.take<int>(1));
    give_workspace(*three_, part, scratch);
    return {volumes, outputs, part};
  }

  std::unique_ptr<Operator> three_;
  Axis axis_;
  Items::Step step_;
};

// Each row is copied into the volumes that it reaches, and the output's sites are found inside those.
class StridedSites final : public Operator {
 public:
  StridedSites(const Attributes& attributes, MakeOperator make)
      : three_(make(part_of(attributes, false))), axis_(part_of(attributes, true)) {
    const bool bounded = attributes.text("rule") == "spconv", transposed = attributes.flag("transposed");
    step_ = transposed ? Items::kToTap : bounded ? Items::kToWindow : Items::kRoundDown;
    require(step_ != Items::kRoundDown || (axis_.taps == 1 && axis_.pad == 0),
            "by MinkowskiEngine's rule the sites follow from the strides alone");
    bound_ = bounded ? part_of(attributes, true).integer("spatial_shape", 1) : 0;
    const auto second = [&](const char* name) { return attributes.integers(name, 0)[1]; };
    nowhere_ =
        -1 - (transposed ? (second("kernel_shape") - 1) * second("dilations") / second("strides") : second("pads"));
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    Tensors folded = in;
    folded[kCoordinates] = as_three(in[kCoordinates], in[kCount]);
    std::vector<Shape> shapes = three_->output_shapes(folded);
    shapes[0] = shapes[0].with(1, kColumns);
    return shapes;
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    plan(call, scratch);
    return scratch.used();
  }

  void launch(const Call& call) const override {
    Scratch scratch(call);
    const auto [volumes, part] = plan(call, scratch);
    fold(volumes, part.inputs[kCoordinates].as<int4>(), part.inputs[kCount].as<int>(), nowhere_, call.stream);
    three_->launch(part);
    unfold(volumes.items, part.outputs[0].as<int4>(), RowCount(call.outputs[1], call.outputs[0].size(0)),
           call.outputs[0].as<int>(), call.stream);
  }

 private:
  enum Input { kCoordinates, kCount };

  std::pair<Volumes, Call> plan(const Call& call, Scratch& scratch) const {
    const Volumes volumes(scratch, items_of(call.inputs[kCoordinates], call.inputs[kCount], axis_, step_, bound_));
    const int64_t items = volumes.items.capacity(), rows = call.outputs[0].size(0);
    Call part = call;
    part.inputs[kCoordinates] = indices({items, 4}, scratch.take<int4>(items));
    part.inputs[kCount] = indices({1}, scratch.take<int>(1));
    part.outputs[0] = indices({rows, 4}, scratch.take<int4>(rows));
    give_workspace(*three_, part, scratch);
    return {volumes, part};
  }

  std::unique_ptr<Operator> three_;
  Axis axis_;
  Items::Step step_;
  int bound_, nowhere_;  // No output is reached from `nowhere_` on the second axis.
};

}  // namespace four_axes

std::unique_ptr<Operator> map_of_any_rank(const Attributes& attributes, MakeOperator make) {
  return four_axes::has_four(attributes) ? std::make_unique<four_axes::Map>(attributes, make) : make(attributes);
}

std::unique_ptr<Operator> sites_of_any_rank(const Attributes& attributes, MakeOperator make) {
  if (!four_axes::has_four(attributes)) return make(attributes);
  return std::make_unique<four_axes::StridedSites>(attributes, make);
}

}  // namespace trtconv
