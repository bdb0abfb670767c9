"""Sparse-mask convolution."""

from typing import NamedTuple

import torch
from torch import Tensor

from trtconv.errors import located
from trtconv.operators.masked import NORM
from trtconv.operators.shapes import require, require_rank
from trtconv_torch.library import dispatch
from trtconv_torch.ops.arguments import Ints, window

Norm = tuple[Tensor, Tensor, Tensor, Tensor]


class ActivePixels(NamedTuple):
    """A mask as the list that the kernels read."""

    pixels: Tensor
    size: Tensor


def list_pixels(mask: Tensor) -> ActivePixels:
    if mask.dtype not in (torch.bool, torch.int32):
        mask = mask != 0
    return ActivePixels(*dispatch("active_pixels", mask.int()))


def masked_conv2d(
    input: Tensor,
    mask: Tensor | ActivePixels,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    *,
    fill: float = 0.0,
    norm: Norm | None = None,
) -> Tensor:
    """A convolution at the pixels where `mask` [N or 1, 1, Ho, Wo] is not zero, and `fill` at the others.

    `norm` is (mean [N, G], rstd [N, G], gamma, beta), and applies to the active pixels.
    """
    with located("masked_conv2d"):
        require_rank("input", tuple(input.shape), 4)
        require_rank("weight", tuple(weight.shape), 4)
        require(norm is None or len(norm) == len(NORM), "norm must be (mean, rstd, gamma, beta)")
        attributes = window(2, stride, padding, dilation)
    group = max(int(input.shape[1]) // max(int(weight.shape[1]), 1), 1)
    pixels = mask if isinstance(mask, ActivePixels) else list_pixels(mask)
    statistics = dict(zip(NORM, norm or (), strict=False))
    return dispatch(
        "masked_conv", input, *pixels, weight, bias=bias, **statistics, group=group, fill=float(fill), **attributes
    )
