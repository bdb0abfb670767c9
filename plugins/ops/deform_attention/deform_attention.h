#pragma once

#include "core/operator.h"

namespace trtconv {

using DeformAttentionTypes = FloatTypes;

struct AttentionOptions {
  enum Input { kValue, kSpatialShapes, kLevelStarts, kLocations, kWeights, kReference };

  static constexpr int kMostLevels = 64;
  static constexpr int kMostPoints = 1024;  // Of all levels together.

  int levels;
  int points;
  int16_t first_point[kMostLevels + 1];  // Of each level, and then `points`.
  int anchors;
  float offset_scale;
  bool softmax;
};

void launch_deform_attention(const Call& call, const AttentionOptions& options);

}  // namespace trtconv
