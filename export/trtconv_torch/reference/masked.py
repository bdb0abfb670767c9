"""Sparse-mask convolution."""

import torch
from torch import Tensor

from trtconv.operators.spec import Arguments
from trtconv_torch.reference.fusion import activate, scale_and_shift
from trtconv_torch.reference.volumetric import convolve


def active_pixels(a: Arguments) -> tuple[Tensor, Tensor]:
    """The active pixels in order, and then the others backwards."""
    active = a.mask.flatten() != 0
    index = torch.arange(len(active), device=active.device)
    pixels = torch.where(active, index, 2 * len(active) - index).argsort()
    return pixels.reshape(a.mask.shape).int(), active.sum().reshape(1).int()


def is_active(a: Arguments) -> Tensor:
    pixels = a.pixels.flatten().long()
    listed = torch.arange(pixels.shape[0], device=pixels.device) < a.count
    return torch.zeros_like(listed).scatter(0, pixels, listed).reshape(a.pixels.shape)


def masked_conv(a: Arguments) -> Tensor:
    if a.background is not None:
        a = Arguments(**vars(a) | {"input": torch.where(a.input_mask != 0, a.input, a.background)})
    z = scale_and_shift(convolve(a), a.scale, a.bias)
    if a.mean is not None:
        grouped = z.unflatten(1, (a.mean.shape[1], -1))
        normalised = (grouped - a.mean[..., None, None, None]) * a.rstd[..., None, None, None]
        z = scale_and_shift(normalised.flatten(1, 2), a.gamma, a.beta)
    return activate(a, torch.where(is_active(a), z, a.fill))
