#include "core/operator.h"

namespace trtconv {

// One line an operator. Each function is defined in the operator's folder.
#define TRTCONV_OPERATORS(X) \
  X(deform_conv_spec)        \
  X(deform_conv_pack_spec)   \
  X(deform_sample_spec)      \
  X(deform_attention_spec)   \
  X(channel_arithmetic_spec) \
  X(layer_norm_spec)         \
  X(map_tokens_spec)         \
  X(active_pixels_spec)      \
  X(masked_conv_spec)        \
  X(conv_spec)               \
  X(conv_transpose_spec)     \
  X(fused_conv_spec)         \
  X(fused_norm_spec)         \
  X(group_norm_spec)         \
  X(group_statistics_spec)   \
  X(vol2col_spec)            \
  X(col2vol_spec)            \
  X(voxelize_spec)           \
  X(sparse_sites_spec)       \
  X(sparse_cells_spec)       \
  X(sparse_map_spec)         \
  X(sparse_order_spec)       \
  X(sparse_conv_spec)        \
  X(activate_rows_spec)      \
  X(quantize_rows_spec)      \
  X(sparse_conv_int8_spec)   \
  X(sparse_pool_spec)        \
  X(to_dense_spec)           \
  X(hard_voxelize_spec)      \
  X(select_rows_spec)        \
  X(unique_rows_spec)        \
  X(sort_rows_spec)          \
  X(float_keys_spec)         \
  X(integer_program_spec)    \
  X(patch_attention_spec)    \
  X(scatter_rows_spec)       \
  X(nms_spec)                \
  X(roi_align_spec)          \
  X(bev_pool_spec)           \
  X(camera_attention_spec)   \
  X(direct_max_pool_spec)    \
  X(flex_conv_spec)          \
  X(flex_pool_spec)          \
  X(knn_spec)

#define TRTCONV_DECLARE(spec) OperatorSpec spec();
#define TRTCONV_CALL(spec) spec(),

TRTCONV_OPERATORS(TRTCONV_DECLARE)

const std::vector<OperatorSpec>& operator_specs() {
  // Never destroyed: a host may release its plugins after this library's destructors have run.
  static const auto* specs = new std::vector<OperatorSpec>{TRTCONV_OPERATORS(TRTCONV_CALL)};
  return *specs;
}

}  // namespace trtconv
