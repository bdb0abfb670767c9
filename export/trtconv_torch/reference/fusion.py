"""The work that is fused after a convolution's sum."""

import torch
from torch import Tensor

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
    if a.activation == "relu":
        return torch.relu(values)
    if a.activation == "gelu":
        return torch.nn.functional.gelu(values)
    return torch.nn.functional.leaky_relu(values, a.alpha) if a.activation == "leaky_relu" else values


def epilogue(a: Arguments, sums: Tensor) -> Tensor:
    return activate(a, scale_and_shift(sums, a.scale, a.bias))
