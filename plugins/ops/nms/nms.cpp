#include "ops/nms/nms.h"

namespace trtconv {
namespace nms {
namespace {

class Nms final : public Operator {
 public:
  explicit Nms(const Attributes& attributes)
      : limits_{attributes.integer("pre_max", 0), attributes.integer("post_max", 0)} {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Tensor &boxes = in[kBoxes], &scores = in[kScores];
    boxes.require_rank(3);
    scores.require_rank(3);
    const int64_t columns = boxes.size(2);
    require(columns == kCentre || columns == kUpright || columns == kRotated, "a box has 2, 4 or 5 columns, not ",
            columns);
    const Dim images = boxes.shape[0], classes = scores.shape[1], rows = boxes.shape[1];
    require(!rows.known() || rows.value() < (1 << 28), "there are 2^28 boxes or more");
    require(!(images * classes).known() || (images * classes).value() < (1 << 28),
            "there are 2^28 lists of scores or more");
    scores.require_shape({images, classes, rows});
    in[kLabels].require_shape({images, rows});
    for (Input single : {kThreshold, kScoreThreshold, kCount}) in[single].require_shape({1});
    const int most = limits_.post_max ? limits_.post_max : limits_.pre_max;
    return {{images, classes, most ? Dim(most) : rows}, {images, classes}};
  }

  size_t workspace_bytes(const Call& call) const override { return nms::workspace_bytes(call, limits_); }
  void launch(const Call& call) const override { nms::launch(call, limits_); }

 private:
  Limits limits_;
};

}  // namespace
}  // namespace nms

OperatorSpec nms_spec() {
  return {"TrtconvNms",
          /*version=*/1,
          /*types=*/{},
          {{"boxes", Role::kFloats},
           {"scores", Role::kFloats},
           {"threshold", Role::kFloats},
           {"score_threshold", Role::kFloats, true},
           {"labels", Role::kIndices, true},
           {"count", Role::kIndices, true}},
          {{"indices", Role::kIndices}, {"counts", Role::kIndices}},
          {{"pre_max", 0}, {"post_max", 0}},
          make_operator<nms::Nms>};
}

}  // namespace trtconv
