#pragma once

#include "core/convolution.h"

namespace trtconv {

using FlexConvTypes = FloatTypes;

enum FlexInput { kFlexFeatures, kFlexWeight, kFlexNeighbours, kFlexPositions, kFlexScale, kFlexBias, kFlexResidual };

size_t flex_workspace_bytes(const Call& call, bool transposed);
// It launches only if it suits the layer. `features` are staged.
bool try_resident_flex(const Call& call, const Tensor& features, const Fusion& fusion);
void launch_flex_conv(const Call& call, const Fusion& fusion, bool transposed);

}  // namespace trtconv
