"""The deformable operators."""

import math

from torch import Tensor

from trtconv.errors import Error, located
from trtconv.operators.shapes import require_rank, show
from trtconv_torch.library import dispatch
from trtconv_torch.ops.arguments import Ints, per_axis, window


def deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Deformable convolution in 2D or 3D, as `torchvision.ops.deform_conv2d`. With a mask it is DCNv2.

    The groups and the offset groups follow from the shapes. Offsets and mask may be FP32 whatever the features are.
    """
    with located("deform_conv"):
        shape, rank = weight.shape, weight.dim() - 2
        if not (rank in (2, 3) and input.dim() == offset.dim() == rank + 2 and weight.numel() > 0):
            require_rank("weight", tuple(shape), 4, 5)
            require_rank("input", tuple(input.shape), rank + 2)
            require_rank("offset", tuple(offset.shape), rank + 2)
            raise Error(f"weight has the empty shape {show(shape)}.")
        attributes = window(rank, stride, padding, dilation)
    group = max(int(input.shape[1]) // int(shape[1]), 1)
    offset_group = max(int(offset.shape[1]) // (rank * int(math.prod(shape[2:]))), 1)
    return dispatch(
        "deform_conv", input, offset, weight, mask, bias=bias, group=group, offset_group=offset_group, **attributes
    )


def deform_sample(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    kernel_size: Ints,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    softmax: bool = False,
    remove_center: bool = False,
) -> Tensor:
    """The core of DCNv3 and DCNv4, on [N, H, W, C] tensors. Without a mask, `offset` is DCNv4's packed tensor."""
    with located("deform_sample"):
        attributes = {"kernel_shape": per_axis("kernel_size", kernel_size, 2), **window(2, stride, padding, dilation)}
    options = {"offset_scale": float(offset_scale), "softmax": int(softmax), "remove_center": int(remove_center)}
    return dispatch("deform_sample", input, offset, mask, group=groups, **attributes, **options)
