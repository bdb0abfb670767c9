#pragma once

#include "core/convolution.h"

namespace trtconv {

using ColumnsTypes = FloatTypes;

// The volume is [batch, channel, depth, height, width], and the columns are [batch, channel and tap, window].
void launch_vol2col(const Tensor& volume, const Tensor& columns, const WindowGeometry& window, cudaStream_t stream);
void launch_col2vol(const Tensor& columns, const Tensor& volume, const WindowGeometry& window, cudaStream_t stream);

}  // namespace trtconv
