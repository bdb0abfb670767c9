#pragma once

#include "core/convolution.h"
#include "kernels/workspace.h"

namespace trtconv {

using DeformConvTypes = FloatTypes;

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

  int rank() const { return input.shape.rank() - 2; }
};

// A(row, tap) is the input interpolated at the tap's position plus its offset. The loaders differ in how many channels
// are sampled at one position, which the two kinds of groups decide. The first two launch only if they suit the layer.
bool try_windowed_loader(const DeformConvLaunch& launch);
template <int kRank>
bool try_stepwise_loader(const DeformConvLaunch& launch);
void launch_vectorwise_loader(const DeformConvLaunch& launch);

}  // namespace trtconv
