#pragma once

#include "core/convolution.h"

namespace trtconv {

using DeformSampleTypes = FloatTypes;

struct SampleOptions {
  int groups;
  float offset_scale;
  bool softmax;
  bool remove_center;
  bool packed;  // Each group's mask follows its offsets in their tensor, as in DCNv4.
};

// The inputs are the features, the offsets and the mask, each [batch, height, width, channel].
void launch_deform_sample(const Call& call, const WindowGeometry& window, const SampleOptions& options);

}  // namespace trtconv
