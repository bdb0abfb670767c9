// A group norm takes three steps: the moments of each channel over slices of an image, their merging into a table, and
// applying that. A convolution can take the first step for its output, and the last for its input.
#pragma once

#include "core/convolution.h"

namespace trtconv {

using GroupNormTypes = FloatTypes;

enum GroupNormInput { kNormInput, kNormScale, kNormBias, kNormResidual };

// A mean, and the sum of the squared distances from it. Merging these never subtracts large numbers.
struct Moments {
  float count, mean, squares;
};

constexpr int kMostSlices = 500;  // Of `find_moments`.

// A table holds FP32, and gives `(x - mean) * factor + bias`.
enum TableRow { kMeanRow, kFactorRow, kBiasRow, kTableRowCount };
inline Shape table_shape(const Shape& input) { return {input[0], kTableRowCount, padded_channels(input[1].value())}; }

void check_groups(const Shape& input, int groups);

// Writes [image, channel, slice], and gives the number of slices.
int find_moments(const Tensor& input, int groups, Moments* moments, cudaStream_t stream);
// Reads the scale and the bias of `fusion`,
void write_table(const Shape& input, const Moments* moments, int slices, int groups, float epsilon,
                 const Fusion& fusion, float* table, cudaStream_t stream);
// and this its residual and its activation. `output` may be `input`.
void apply_table(const Tensor& input, const float* table, const Fusion& fusion, const Tensor& output,
                 cudaStream_t stream);

size_t group_norm_workspace_bytes(const Tensor& input);
void launch_group_norm(const Call& call, const Fusion& fusion, int groups, float epsilon);
void launch_group_statistics(const Call& call, int groups, float epsilon, bool unbiased);

}  // namespace trtconv
