"""PyTorch's ways to give windows and indices, as our operators take them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtconv.errors import Error

Ints = int | Sequence[int]


def per_axis(name: str, value: Ints, rank: int) -> list[int]:
    if type(value) is int:
        return [value] * rank
    values = list(value) if isinstance(value, Sequence) else [value]
    if isinstance(value, str) or len(values) not in (1, rank):
        raise Error(f"{name} is {value!r}, but must be one number or {rank}.")
    return [int(item) for item in values] * (rank // len(values))


def window(rank: int, stride: Ints, padding: Ints, dilation: Ints) -> dict[str, list[int]]:
    return {
        "strides": per_axis("stride", stride, rank),
        "pads": per_axis("padding", padding, rank) * 2,
        "dilations": per_axis("dilation", dilation, rank),
    }


def as_indices(name: str, values: Tensor) -> Tensor:
    """As int32. An index that does not fit stays out of range."""
    if values.dtype not in (torch.int32, torch.int64):
        raise Error(f"{name} holds {values.dtype}, but must hold torch.int32 or torch.int64.")
    if values.dtype == torch.int64 and not torch.compiler.is_exporting():
        values = values.clamp(-(2**31), 2**31 - 1)
    return values.int()
