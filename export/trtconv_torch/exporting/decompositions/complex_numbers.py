"""Arithmetic on complex tensors in PyTorch's steps, which decide what overflows and where an infinity becomes NaN."""

from typing import Any

import torch
from torch import Tensor

from trtconv_torch.exporting.decompositions.writing import decomposes, scalar


def _parts(value: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """`like` has the type of the parts."""
    if not isinstance(value, Tensor):
        real, imaginary = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
        return scalar(real, like), scalar(imaginary, like)
    if not value.is_complex():
        return value.to(like.dtype), scalar(0, like)
    pairs = torch.view_as_real(value.resolve_conj()).to(like.dtype)
    return pairs[..., 0], pairs[..., 1]


def _operands(*pair: Any) -> list[Tensor] | None:
    """The parts of both. None unless one is a complex tensor."""
    if (first := next((x for x in pair if isinstance(x, Tensor) and x.is_complex()), None)) is None:
        return None
    typed: list[Any] = [x if isinstance(x, Tensor) else 1 for x in pair]
    dtype = torch.result_type(*typed).to_real()
    return [part for value in pair for part in _parts(value, scalar(0, first, dtype))]


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


@decomposes("add.Tensor", 1, takes_complex=True)
@decomposes("sub.Tensor", -1, takes_complex=True)
def _sum(sign: int, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    """The factor is complex too."""
    if (parts := _operands(input, other)) is None:
        return NotImplemented
    (a, b, c, d), (e, f) = parts, _parts(alpha * sign, parts[0])
    return _joined(a + (c * e - d * f), b + (c * f + d * e))


@decomposes("div.Tensor", takes_complex=True)
def _quotient(input: Any, other: Any) -> Any:
    """Smith's method, which never squares the divisor."""
    if (parts := _operands(input, other)) is None:
        return NotImplemented
    a, b, c, d = parts
    is_flat, is_zero = c.abs() >= d.abs(), (c == 0) & (d == 0)
    large, small = torch.where(is_flat, c, d), torch.where(is_flat, d, c)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = torch.where(is_flat, a + b * ratio, a * ratio + b) * scale
    imaginary = torch.where(is_flat, b - a * ratio, b * ratio - a) * scale
    return _joined(torch.where(is_zero, a / c.abs(), real), torch.where(is_zero, b / d.abs(), imaginary))


@decomposes("mean mean.dim", takes_complex=True)
def _mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    if not input.is_complex() or dtype not in (None, input.dtype):
        return NotImplemented
    real, imaginary = (part.mean(dim, keepdim) for part in _parts(input, scalar(0, input, input.dtype.to_real())))
    return _joined(real + imaginary * 0, imaginary - real * 0)
