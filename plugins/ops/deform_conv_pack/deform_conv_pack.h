#pragma once

#include "ops/deform_conv/deform_conv.h"

namespace trtconv {

// A sample's size in the table, and the rows to which that is padded. Engines store the workspace that they give.
constexpr int kSampleBytes = 16, kTableRows = 128;

struct PackLaunch {
  DeformConvLaunch deform;  // Its offset tensor has a shape, and no data.
  const Tensor& offset_weight;
  const Tensor& offset_bias;
  void* table;  // Room for the samples of all pixels.
};

// One kernel, if the layer is one wave of the Hopper loop and that pays.
bool try_fused_offsets(const PackLaunch& launch);

// Two kernels, for any layer.
void launch_with_stored_samples(const PackLaunch& launch);
// What the second would take in the Hopper loop.
double stored_samples_cycles(const PackLaunch& launch);

}  // namespace trtconv
