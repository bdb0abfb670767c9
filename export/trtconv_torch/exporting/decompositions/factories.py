"""Operators that make tensors from numbers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtconv_torch.exporting.decompositions.writing import aten, decomposes


def _is_coarse(bound: Any) -> bool:
    """Whether sums of it are exact in FP32."""
    return isinstance(bound, int | torch.SymInt) or (isinstance(bound, float) and (bound * 64).is_integer())


@decomposes("arange arange.start arange.start_step")
def _arange(*bounds: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """ONNX's Range counts its elements in their own type, and adds up the rounding of its steps."""
    start, end, step = (*((0,) if len(bounds) == 1 else ()), *bounds, 1)[:3]
    has_floats = any(isinstance(bound, float | torch.SymFloat) for bound in bounds)
    dtype = dtype or (torch.get_default_dtype() if has_floats else torch.int64)
    if not dtype.is_floating_point:  # PyTorch's translation counts narrow integers in FP32.
        return NotImplemented if has_floats or dtype == torch.int64 else torch.arange(*bounds, **options).to(dtype)
    if not has_floats:
        return NotImplemented
    if all(map(_is_coarse, (start, end, step))):
        return aten.arange.start_step(start, end, step, dtype=dtype, **options)
    index = torch.arange(math.ceil((end - start) / step), **options)
    return (index.to(torch.promote_types(dtype, torch.float32)) * step + start).to(dtype)


@decomposes("prims::scalar_tensor")
def _number(value: Any, **options: Any) -> Tensor:
    return torch.scalar_tensor(value, **options)


@decomposes("hann_window hann_window.periodic", (0.5, -0.5))
@decomposes("hamming_window hamming_window.periodic", (0.54, -0.46))
@decomposes("blackman_window blackman_window.periodic", (0.42, -0.5, 0.08))
def _window(
    weights: Sequence[float], length: Any, periodic: bool = True, *, dtype: Any = None, **options: Any
) -> Tensor:
    """ONNX's Hamming window has other weights."""
    cells = torch.arange(length, **options)
    angles = cells * (2 * math.pi) / (torch.full_like(cells, length) - int(not periodic))
    window = sum(weight * (k * angles).cos() for k, weight in enumerate(weights))
    return torch.where(torch.full_like(cells, length) == 1, 1, window).to(dtype or angles.dtype)
