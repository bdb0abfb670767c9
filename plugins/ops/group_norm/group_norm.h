#pragma once

#include "core/convolution.h"

namespace trtconv {

using GroupNormTypes = FloatTypes;

enum GroupNormInput { kNormInput, kNormScale, kNormBias, kNormResidual };

size_t group_norm_workspace_bytes(const Tensor& input);
void launch_group_norm(const Call& call, const Fusion& fusion, int groups, float epsilon);
void launch_group_statistics(const Call& call, int groups, float epsilon, bool unbiased);

}  // namespace trtconv
