"""The compiled deformable attention of mmcv, BEVFormer, Deformable DETR, Mask2Former, transformers 4 and DCNv4."""

from torch import Tensor

from trtconv_torch import ops
from trtconv_torch.recognisers.tables import function


@function(
    "value,shapes,start,loc,weight",
    "MultiScaleDeformableAttnFunction",
    "MultiScaleDeformableAttnFunction_fp32",
    "MultiScaleDeformableAttnFunction_fp16",
    "MultiScaleDeformableAttentionFunction",
    "MSDeformAttnFunction",
)
def _attention(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return ops.deform_attention(value, shapes, starts, locations, weights)


@function("value,shapes,start,loc_attn,K?", "FlashDeformAttnFunction")
def _flash(value: Tensor, shapes: Tensor, starts: Tensor, packed: Tensor, points: int | None) -> Tensor:
    """For each head, `packed` has the locations of all its points and then their logits."""
    levels = len(shapes)
    packed = packed.reshape(*packed.shape[:3], -1)
    points = points or packed.shape[3] // (3 * levels)
    locations, logits = packed[..., : 2 * levels * points], packed[..., 2 * levels * points :]
    return ops.deform_attention(
        value, shapes, starts, locations.unflatten(3, (-1, 2)), logits, [points] * levels, softmax=True
    )
