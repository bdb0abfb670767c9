#pragma once

#include "core/convolution.h"
#include "kernels/workspace.h"

namespace trtconv {

using MaskedConvTypes = FloatTypes;

// gamma * rstd * (z - mean) + beta, with statistics for each image and channel group. All are absent or none.
struct GivenNorm {
  const Tensor &mean, &rstd, &gamma, &beta;
};

struct MaskedConvLaunch {
  const Call& call;
  Tensor input;  // Staged.
  Scratch scratch;
  const Tensor &pixels, &count, &weight;
  Fusion fusion;
  GivenNorm norm;
  WindowGeometry window;
  int groups, group_channels;
  float fill;
};

void launch_masked_conv(const MaskedConvLaunch& launch);
void fill_inactive_pixels(const MaskedConvLaunch& launch);

}  // namespace trtconv
