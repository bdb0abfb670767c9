"""Measures how far two results are apart, so that large columns hide no small one."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# Rounding of numbers near 1, as in an approximated sigmoid, which a slice of tiny values shows as a large share.
_ABSOLUTE_ULPS = 16
_RELATIVE_ULPS = 256


def tolerance(dtypes: Sequence[torch.dtype]) -> float:
    """For the relative error. It is wide, since it is to find a wrong function and not a loss of accuracy."""
    return 1e-1 if torch.bfloat16 in dtypes else 2e-2 if torch.float16 in dtypes else 1e-3


def _by_slice(tensor: Tensor) -> Tensor:
    """The root mean square of the whole, and then of each slice along each axis."""
    squares = tensor.square()
    axes = range(tensor.dim())
    slices = [squares.mean([other for other in axes if other != axis]) if len(axes) > 1 else squares for axis in axes]
    return torch.cat([squares.mean()[None], *slices]).sqrt()


def _slice_names(shape: Sequence[int]) -> Iterator[str]:
    yield ""
    for axis, size in enumerate(shape):
        yield from (f" at index {index} of axis {axis}" for index in range(size))


def errors(got: Tensor, want: Tensor, dtypes: Sequence[torch.dtype] = ()) -> Tensor:
    """For the whole and for each slice: the relative error of floats, or the share of integers that differ.

    `dtypes` are those in which the two were computed. The error is infinite for another shape, and at least 1 for a
    NaN or an infinity that only one has.
    """
    if got.shape != want.shape or not want.numel():
        return torch.full((1 + sum(want.shape),), 0.0 if got.shape == want.shape else math.inf, dtype=torch.float64)
    if not want.is_floating_point():
        return _by_slice((got.cpu() != want.cpu()).double()).square()
    rounding = max(torch.finfo(dtype).eps for dtype in (torch.float32, want.dtype, *dtypes))
    is_exact = want.is_cpu  # A GPU may multiply in TF32.
    got, want = got.cpu().double(), want.cpu().double()
    finite = got.isfinite() & want.isfinite()
    unlike = _by_slice((~(finite | (got == want) | (got.isnan() & want.isnan()))).double()) > 0
    error, size = _by_slice((got - want).where(finite, 0)), _by_slice(want.where(finite, 0))
    allowed = tolerance(dtypes)
    if rounding < 1e-6 and is_exact:  # Nor does a common offset hide anything, such as that of a map's coordinates.
        spread = _by_slice((want - want[finite].mean().nan_to_num()).where(finite, 0))
        size = size.minimum(spread + size * _RELATIVE_ULPS * rounding / allowed)
    floor = torch.full_like(size, _ABSOLUTE_ULPS * rounding / allowed if rounding < 1e-6 else min(float(size[0]), 1))
    floor[0] = 1e-6
    return (error / size.maximum(floor).clamp(min=1e-30)).maximum(unlike.double())


def distance(got: Tensor, want: Tensor) -> float:
    """The largest of the `errors`."""
    return float(errors(got, want, [want.dtype] if want.is_floating_point() else []).max())


def agree(got: Tensor, want: Tensor) -> bool:
    return distance(got, want) <= tolerance([want.dtype])


def describe(error: float, got: Tensor, want: Tensor, index: int = 0) -> str:
    """`index` is that of the error among the `errors`."""
    if got.shape != want.shape:
        return f"the shape is {list(got.shape)} in place of {list(want.shape)}"
    where = next(name for number, name in enumerate(_slice_names(want.shape)) if number == index)
    return (
        f"the relative error{where} is {error:.2g}"
        if want.is_floating_point()
        else f"{error:.1%} of the elements{where} differ"
    )
