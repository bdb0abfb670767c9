// Multi-scale deformable attention, as in Deformable DETR.
#include "ops/deform_attention/deform_attention.h"

namespace trtconv {
namespace {

class DeformAttention final : public Operator {
  using In = AttentionOptions;

 public:
  explicit DeformAttention(const Attributes& attributes) {
    const Attributes::Ints& points = attributes.integers("points_per_level", 1, In::kMostPoints);
    require(!points.empty() && points.size() <= In::kMostLevels, "there must be 1 to ", In::kMostLevels, " levels");
    for (int count : points) {
      options_.points += count;
      require(options_.points <= In::kMostPoints, "there are more than ", In::kMostPoints, " points");
      options_.first_point[++options_.levels] = static_cast<int16_t>(options_.points);
    }
    options_.anchors = attributes.integer("anchors", 1, In::kMostPoints);
    options_.offset_scale = attributes.real("offset_scale");
    options_.softmax = attributes.flag("softmax");
  }

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Tensor &value = in[In::kValue], &reference = in[In::kReference];
    value.require_rank(4);
    in[In::kWeights].require_rank(4);
    const Dim batch = value.shape[0], queries = in[In::kWeights].shape[1];
    const int64_t heads = value.size(2);
    in[In::kSpatialShapes].require_shape({options_.levels, 2});
    in[In::kLevelStarts].require_shape({options_.levels});
    in[In::kLocations].require_shape({batch, queries, heads, options_.points, 2});
    in[In::kWeights].require_shape({batch, queries, heads, options_.points});
    if (reference) {
      reference.require_rank(4);
      const bool boxes = options_.anchors == 1 && reference.size(3) == 4;
      reference.require_shape({reference.shape[0].may_equal(1) ? reference.shape[0] : batch, queries,
                               reference.size(2) == 1 ? 1 : options_.levels, boxes ? 4 : 2 * options_.anchors});
    }
    for (const Dim& count : {value.shape.volume(1), batch * queries * heads * value.size(3),
                             in[In::kWeights].shape.volume(), reference.shape.volume()}) {
      require(!count.known() || count.value() <= INT32_MAX,
              "one image's value, the weights, the reference and the output must each have fewer than 2^31 elements");
    }
    return {{batch, queries, heads * value.size(3)}};
  }

  void launch(const Call& call) const override { launch_deform_attention(call, options_); }

 private:
  AttentionOptions options_ = {};
};

}  // namespace

OperatorSpec deform_attention_spec() {
  return {"TrtconvDeformAttention",
          /*version=*/1,
          DeformAttentionTypes::all(),
          {{"value", Role::kFeatures, false, false},
           {"spatial_shapes", Role::kIndices},
           {"level_start_index", Role::kIndices},
           {"locations", Role::kPositions, false, false},
           {"weights", Role::kPositions, false, false},
           {"reference", Role::kFloats, true}},
          {{"output", Role::kFeatures, false, false}},
          {"points_per_level", {"softmax", 0}, {"offset_scale", 0.5f}, {"anchors", 1}},
          make_operator<DeformAttention>};
}

}  // namespace trtconv
