// The kernels of backward passes. TensorRT does not know them. export/trtconv_torch/gradients is their only caller, and
// gives each the shapes that it states. Features have their channels last, and gradients of features are FP32 sums that
// start at zero. A gradient that is absent is not computed.
#pragma once

#include "core/attributes.h"
#include "core/tensor.h"

namespace trtconv {

// A convolution's gradients are two GEMMs around a kernel. That kernel is given, for a chunk of the output's rows, the
// gradient of the columns. It passes that on to the inputs, and leaves the columns themselves in its place.

// input [N, *sizes, C], offset and mask [N, channels, *output sizes], columns [groups, rows, taps * C / groups], and
// the gradients of the first three.
void deform_conv_gradients(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);
// features [inputs, C], map [taps, outputs], count, columns [1, rows, taps * C], and the features' gradient.
void sparse_conv_gradients(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);
// features [B, N, C], positions [B, D, N], neighbours [B, K, N], columns [1, rows, (D + 1) * C], and the gradients of
// the first two.
void flex_conv_gradients(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);

// Sparse layers of 16 bits whose channels are multiples of 8 need no columns.

// map, count, and the inverse [taps, inputs]: one of the outputs that read each input through each tap, or -1.
void invert_sparse_map(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);
// Adds what the other such outputs give, which only repeated sites have: map, count, the inverse, the output's
// gradient, the weight, and the features' gradient.
void repeated_site_gradients(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);
// features, map, count, the output's gradient, and the weight's.
void sparse_weight_gradient(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);

// These two start with the value, the offsets, the weights, the output's gradient, the gradients of the first three
// and, for a softmax, a float of scratch for each weight. Each is dense, in the shape that the operator takes.

// Then the levels' shapes and starts, the reference points, and their gradient.
void attention_gradients(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);
// A `packed` tensor is given as both the offsets and the weights.
void sampling_gradients(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);

// The output's gradient and argmax [rows, C], and the features' gradient.
void max_pool_gradients(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);

// The memory of each image of the first tensor is a matrix with `rows`. The second gets its transpose, in its own type.
void transpose_images(const Attributes& attributes, const Tensors& tensors, cudaStream_t stream);

}  // namespace trtconv
