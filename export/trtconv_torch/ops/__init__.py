"""The operators as functions. docs/operators.md defines them.

On a GPU they run our kernels. On a CPU, and in FP64, they run their references.
"""

from trtconv_torch import library as _library  # noqa: F401  Registers torch.ops.trtconv.
from trtconv_torch.ops.attention import deform_attention
from trtconv_torch.ops.boxes import nms, padded_nms
from trtconv_torch.ops.cameras import bev_pool, bev_pool_v2, camera_attention
from trtconv_torch.ops.deformable import deform_conv, deform_sample
from trtconv_torch.ops.masked import masked_conv2d
from trtconv_torch.ops.patches import patch_attention
from trtconv_torch.ops.points import (
    direct_max_pool,
    direct_max_pool_backward,
    flex_conv,
    flex_conv_transpose,
    flex_pool,
    knn,
)
from trtconv_torch.ops.space_filling import space_filling_codes
from trtconv_torch.ops.sparse import (
    merge_sites,
    sparse_add,
    sparse_avg_pool,
    sparse_conv,
    sparse_conv_transpose,
    sparse_global_pool,
    sparse_inverse_conv,
    sparse_max_pool,
    submanifold_conv,
)
from trtconv_torch.ops.volumetric import col2vol, conv3d, conv_transpose3d, group_norm, vol2col
from trtconv_torch.ops.voxels import hard_voxelize, voxelize

__all__ = [
    "bev_pool",
    "bev_pool_v2",
    "camera_attention",
    "col2vol",
    "conv3d",
    "conv_transpose3d",
    "deform_attention",
    "deform_conv",
    "deform_sample",
    "direct_max_pool",
    "direct_max_pool_backward",
    "flex_conv",
    "flex_conv_transpose",
    "flex_pool",
    "group_norm",
    "hard_voxelize",
    "knn",
    "masked_conv2d",
    "merge_sites",
    "nms",
    "padded_nms",
    "patch_attention",
    "space_filling_codes",
    "sparse_add",
    "sparse_avg_pool",
    "sparse_conv",
    "sparse_conv_transpose",
    "sparse_global_pool",
    "sparse_inverse_conv",
    "sparse_max_pool",
    "submanifold_conv",
    "vol2col",
    "voxelize",
]
