// A 3D convolution with the work around it. Only `build` makes such a node.
//
// Before it: the join of two sources' channels, each of which may wait for a group norm's table and an activation, and
// padding that repeats their edges. Or else the rounding of an engine's input, which is linear FP32.
// After it: a norm, or else the widening to an engine's output.
#pragma once

#include "ops/conv/conv.h"
#include "ops/fused_conv/norm.h"

namespace trtconv {

struct Source {
  Tensor features, table;
  Activation activation = {};  // After the table, and only with one.
};

// The base is the plain layer. Its input is the room for the joined sources. With `floats`, its output is room too, and
// it lacks the residual and the activation.
struct FusedLaunch : ConvLaunch {
  explicit FusedLaunch(const ConvLaunch& plain) : ConvLaunch(plain), sources{{plain.input}} {}

  bool has_tables() const { return sources[0].table || sources[1].table; }
  bool joins() const { return has_tables() || sources[1].features; }
  // Whether a loader can take the sources in steps of 16 channels.
  bool joins_between_steps() const { return !sources[1].features || sources[0].features.size(1) % 16 == 0; }

  Source sources[2];
  NormLaunch norm;
  bool keeps_output = true;  // False if only the norm reads it.
  struct {
    Tensor output, residual;
    Activation activation = {};
  } floats;
};

// A kernel does itself what it can, and leaves the rest to these passes.
void narrow_input(const Tensor& input, const Tensor& narrowed, cudaStream_t stream);
void join_sources(const FusedLaunch& launch, const Attributes::Ints& edge_pads = {});
void finish_in_passes(const FusedLaunch& launch, int slices = 0);

// With the kernel that a Conv would get.
void launch_dense_conv(const ConvLaunch& launch);

// They are in the files of the plain layer's kernels of these names.
using FusedKernel = Kernel<FusedLaunch>;
extern const FusedKernel kFusedHopperPatchesKernel, kFusedPortablePatchesKernel;

}  // namespace trtconv
