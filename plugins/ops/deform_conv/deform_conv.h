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
  StagedInput staged;
  const Tensor& offset;
  const Tensor& mask;  // The offset tensor if the mask is joint. Absent for DCNv1.
  const Tensor& weight;
  Fusion fusion;
  WindowGeometry window;
  int groups;
  int offset_groups;
  Modulation modulation;
};

// Instantiated in one file for each type and rank, which compile in parallel.
template <DataType kType, int kRank>
void launch_deform_conv(const DeformConvLaunch& launch);

}  // namespace trtconv
