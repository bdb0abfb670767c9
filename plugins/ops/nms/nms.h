// Greedy non-maximum suppression. A list is one class of one image: its scores, over that image's boxes.
#pragma once

#include "core/operator.h"

namespace trtconv::nms {

enum Input { kBoxes, kScores, kThreshold, kScoreThreshold, kLabels, kCount };
enum Output { kIndices, kCounts };
// The columns of a box say what it is.
enum Kind { kCentre = 2, kUpright = 4, kRotated = 5 };

// How many of a list's best boxes take part, and how many are kept at most. Zero is no limit.
struct Limits {
  int pre_max, post_max;
};

size_t workspace_bytes(const Call& call, const Limits& limits);
void launch(const Call& call, const Limits& limits);

}  // namespace trtconv::nms
