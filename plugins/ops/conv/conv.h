#pragma once

#include "core/convolution.h"
#include "kernels/workspace.h"

namespace trtconv {

using ConvTypes = FloatTypes;

struct ConvLaunch {
  const Call& call;
  Tensor input;  // Staged.
  Scratch scratch;
  const Tensor& weight;
  Fusion fusion;
  WindowGeometry window;
  int groups, group_channels;

  const Tensor& output() const { return call.outputs[0]; }
  // A tactic that names a tile or split-K asks for the main loop.
  bool allows_own_kernel() const { return groups == 1 && call.tactic.tile_columns == 0 && call.tactic.splits == 0; }
};

// Each of these launches its kernel if that suits the layer, and says whether it did.
bool try_depthwise_bands(const ConvLaunch& launch);
bool try_depthwise_strips(const ConvLaunch& launch);
bool try_thin_output(const ConvLaunch& launch);
bool try_thin_input(const ConvLaunch& launch);
bool try_few_outputs(const ConvLaunch& launch);
bool try_narrow(const ConvLaunch& launch);
bool try_stem(const ConvLaunch& launch);
bool try_patches(const ConvLaunch& launch);
bool try_portable_patches(const ConvLaunch& launch);

// These take every layer of their kind.
void launch_depthwise(const ConvLaunch& launch, bool transposed);
void launch_dense(const ConvLaunch& launch);

}  // namespace trtconv
