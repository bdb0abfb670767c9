#pragma once

#include <numeric>

#include "core/convolution.h"
#include "kernels/workspace.h"

namespace trtconv {

using DeformConvTypes = FloatTypes;

// What turns the stored mask into the factor on a sample.
struct Modulation {
  static Modulation from(const Attributes& attributes) {
    return {attributes.flag("joint_mask"), attributes.flag("mask_sigmoid"), attributes.real("mask_gain")};
  }

  bool joint;    // The mask's channels follow the offsets in their tensor.
  bool sigmoid;  // Applied before the gain.
  float gain;
};

inline std::vector<AttributeSpec> deformable_attributes() {
  return convolution_attributes({{"offset_group", 1}, {"joint_mask", 0}, {"mask_sigmoid", 0}, {"mask_gain", 1.f}});
}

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
  int channels() const { return static_cast<int>(input.size(1)); }
  int columns() const { return static_cast<int>(weight.size(0)) / groups; }  // A group's outputs.
  // How many channels in a row are in the same group and the same offset group.
  int span() const { return std::gcd(channels() / groups, channels() / offset_groups); }
  // Whether each starts a vector, and has more than one.
  bool has_wide_spans() const {
    return span() > kChannelAlignment && (span() == channels() || span() % kChannelAlignment == 0);
  }
  // Whether each so many vectors of 16 bytes have one position.
  bool shares_positions(int vectors) const { return span() * size_of(input.type) % (16 * vectors) == 0; }
  // A tactic that names a tile or split-K asks for the main loop.
  bool allows_own_kernel() const { return call.tactic.tile_columns == 0 && call.tactic.splits == 0; }
  // No tactic makes that quick for the narrowest spans.
  bool may_leave_the_loop() const { return allows_own_kernel() || !has_wide_spans(); }
};

// On the first of the kernels below that suits it.
void launch_deform_conv(const DeformConvLaunch& launch);

// Kernels of their own, which launch only if they suit the layer.
bool try_depthwise_kernel(const DeformConvLaunch& launch);
bool try_channelwise_kernel(const DeformConvLaunch& launch);
bool try_pieces(const DeformConvLaunch& launch);
bool try_stored_columns(const DeformConvLaunch& launch);

// A(row, tap) is the input interpolated at the tap's position plus its offset. The loaders differ in how many channels
// are sampled at one position, which the two kinds of groups decide. All but the last launch only if they suit the
// layer.
bool try_windowed_loader(const DeformConvLaunch& launch);
template <int kRank, int kLanes, class Types>
bool try_stepwise_loader(const DeformConvLaunch& launch);
bool try_partial_steps(const DeformConvLaunch& launch);
void launch_vectorwise_loader(const DeformConvLaunch& launch);

// Of half types. It needs 2D layers with weights of one shape, and spans of whole steps.
bool try_stepwise_group(const std::vector<DeformConvLaunch>& launches);

}  // namespace trtconv
