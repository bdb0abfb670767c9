#pragma once

#include "core/convolution.h"
#include "kernels/workspace.h"

namespace trtconv {

// What turns the stored mask into the factor on a sample.
struct Modulation {
  bool joint;    // The mask's channels follow the offsets in their tensor.
  bool sigmoid;  // Applied before the gain.
  float gain;
};

struct DeformConvLaunch {
  const Call& call;
  Tensor input;  // Channels-last.
  Scratch scratch;
  const Tensor& offset;
  const Tensor& mask;  // The offset tensor if the mask is joint. Absent for DCNv1.
  const Tensor& weight;
  Fusion fusion;
  WindowGeometry window;
  int groups;
  int offset_groups;
  Modulation modulation;
};

void launch_deform_conv_2d(const DeformConvLaunch& launch);
void launch_deform_conv_3d(const DeformConvLaunch& launch);

}  // namespace trtconv
