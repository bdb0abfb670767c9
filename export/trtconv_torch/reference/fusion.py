"""The work that is fused after a convolution's sum."""

import torch
from torch import Tensor

from trtconv.operators.activations import ACTIVATIONS, NONE
from trtconv.operators.spec import Arguments


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *(1,) * (like.dim() - 2))


def scale_and_shift(sums: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if scale is not None:
        sums = sums * per_channel(scale, sums)
    return sums if bias is None else sums + per_channel(bias, sums)


def activate(a: Arguments, values: Tensor) -> Tensor:
    """Adds the residual first."""
    if a.residual is not None:
        values = values + a.residual
    if a.activation == NONE:
        return values
    alpha = () if ACTIVATIONS[a.activation].alpha is None else (a.alpha,)
    return getattr(torch.nn.functional, a.activation)(values, *alpha)


def epilogue(a: Arguments, sums: Tensor) -> Tensor:
    return activate(a, scale_and_shift(sums, a.scale, a.bias))
