// Self-attention inside patches of serialised points, as in Point Transformer V3. It stores no scores, and its work
// follows the real rows.
#include "core/rows.h"
#include "kernels/compaction.cuh"
#include "ops/patch_attention/any_width.cuh"
#include "ops/patch_attention/tensor_cores.cuh"

namespace trtconv {
namespace patch_attention {

using Types = FloatTypes;
enum Input { kQkv, kOrder, kFrames, kCount, kCells, kTable };

struct Buffers {
  Buffers(Scratch& scratch, const Tensors& in)
      : patches{RowCount(in[kCount], in[kQkv].size(0)),  in[kOrder].as<int>(), scratch.take<int>(in[kQkv].size(0)),
                scratch.take<int>(in[kQkv].size(0) + 1), scratch.take<int>(1), scratch.take<int>(1)},
        counts(scratch.take<int>(compaction_counts(in[kQkv].size(0)))) {}

  Patches patches;
  int* counts;
};

// A cloud is a run of places with one frame.
Patches find_patches(const Call& call, int patch_size, bool equal_patches) {
  Scratch scratch(call);
  const Buffers buffers(scratch, call.inputs);
  const Patches p = buffers.patches;
  const int* frames = call.inputs[kFrames].as<int>();
  compact(
      p.rows.capacity, buffers.counts, call.stream,
      [=] __device__(int place) -> int {
        return place < p.rows() && (place == 0 || frames[p.row(place)] != frames[p.row(place - 1)]);
      },
      [=] __device__(int place, int is_first, int before) {
        p.cloud_of[place] = before + is_first - 1;
        if (is_first) p.starts[before] = place;
      },
      [=] __device__(int clouds) { p.starts[clouds] = p.rows(), *p.clouds = clouds, *p.size = patch_size; });
  if (equal_patches) {
    for_each_counted(
        p.rows.capacity, call.stream, [=] __device__ { return *p.clouds; },
        [=] __device__(int cloud) { atomicMin(p.size, p.starts[cloud + 1] - p.starts[cloud]); }, 1);
  }
  return p;
}

class PatchAttention final : public Operator {
 public:
  explicit PatchAttention(const Attributes& attributes)
      : heads_(attributes.integer("heads", 1, 1 << 15)),
        patch_size_(attributes.integer("patch_size", 1)),
        equal_patches_(attributes.flag("equal_patches")),
        scale_(attributes.real("scale")) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    check_rows(in[kQkv], in[kCount]);
    const Dim rows = in[kQkv].shape[0];
    const int64_t width = in[kQkv].size(1) / (3 * heads_);
    in[kQkv].require_shape({rows, 3 * heads_ * width});
    require(width >= 1 && width <= any_width::kWidest, "a head must have from 1 to ", any_width::kWidest, " channels");
    in[kOrder].require_shape({rows});
    in[kFrames].require_shape({rows});
    in[kCells].require_shape({rows, 3});
    in[kTable].require_rank(2);
    require(!in[kCells] == !in[kTable], "cells and table go together");
    require(
        !in[kTable] || (in[kTable].size(0) % 6 == 3 && in[kTable].size(0) < (1 << 24) && in[kTable].size(1) == heads_),
        "the table must have three times an odd number of rows, and a column for each head");
    return {{rows, heads_ * width}};
  }

  size_t workspace_bytes(const Call& call) const override {
    Scratch scratch;
    Buffers(scratch, call.inputs);
    return scratch.used();
  }

  void launch(const Call& call) const override {
    const Tensors& in = call.inputs;
    const Patches patches = find_patches(call, patch_size_, equal_patches_);
    const int width = static_cast<int>(call.outputs[0].size(1) / heads_);
    const int reach = in[kTable] ? static_cast<int>(in[kTable].size(0) / 6) : 0;
    dispatch_dtype(Types{}, in[kQkv].type, [&](auto element) {
      using T = decltype(element);
      const Problem<T> problem = {patches, in[kQkv].as<T>(),     call.outputs[0].as<T>(), heads_, width,
                                  scale_,  in[kCells].as<int>(), in[kTable].as<float>(),  reach};
      if constexpr (std::is_same_v<T, __half>) {
        if (tensor_cores::supports(problem)) return tensor_cores::launch(problem, call.stream);
      }
      any_width::launch(problem, call.stream);
    });
  }

 private:
  int heads_, patch_size_;
  bool equal_patches_;
  float scale_;
};

}  // namespace patch_attention

OperatorSpec patch_attention_spec() {
  return {"TrtconvPatchAttention",
          /*version=*/1,
          patch_attention::Types::all(),
          {{"qkv", Role::kFeatures, false, false},
           {"order", Role::kIndices},
           {"frames", Role::kIndices},
           {"count", Role::kIndices, true},
           {"cells", Role::kIndices, true},
           {"table", Role::kFloats, true}},
          {{"output", Role::kFeatures, false, false}},
          {{"heads", 1}, {"patch_size", 1}, {"scale", 1.0f}, {"equal_patches", 0}},
          make_operator<patch_attention::PatchAttention>};
}

}  // namespace trtconv
