"""Plain and transposed convolution, normalisation, and the columns of a volume."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trtconv.operators.convolution import window_sizes
from trtconv.operators.spec import Arguments
from trtconv_torch.reference.fusion import epilogue


def pad(input: Tensor, pads: Sequence[int]) -> Tensor:
    """`pads` is as ONNX has it: before each axis, and then after each. A negative one cuts off."""
    rank = len(pads) // 2
    return functional.pad(input, [pads[side + axis] for axis in reversed(range(rank)) for side in (0, rank)])


def convolve(a: Arguments) -> Tensor:
    function = torch.conv2d if a.input.dim() == 4 else torch.conv3d
    return function(pad(a.input, a.pads), a.weight, None, a.strides, 0, a.dilations, a.group)


def conv(a: Arguments) -> Tensor:
    return epilogue(a, convolve(a))


def conv_transpose(a: Arguments) -> Tensor:
    function = torch.conv_transpose2d if a.input.dim() == 4 else torch.conv_transpose3d
    whole = function(a.input, a.weight, None, a.strides, 0, 0, a.group, a.dilations)
    extra = (0,) * len(a.output_padding) + a.output_padding
    return epilogue(a, pad(whole, [more - cut for more, cut in zip(extra, a.pads, strict=True)]))


def _statistics(a: Arguments, correction: int) -> tuple[Tensor, Tensor, Tensor]:
    grouped = a.input.unflatten(1, (a.groups, -1)).flatten(2)
    mean = grouped.mean(2, keepdim=True)
    variance = (grouped - mean).square().sum(2, keepdim=True) / (grouped.shape[2] - correction)
    return grouped, mean, (variance + a.epsilon).rsqrt()


def group_statistics(a: Arguments) -> tuple[Tensor, Tensor]:
    _, mean, rstd = _statistics(a, a.unbiased)
    return mean[..., 0], rstd[..., 0]


def group_norm(a: Arguments) -> Tensor:
    grouped, mean, rstd = _statistics(a, 0)
    return epilogue(a, ((grouped - mean) * rstd).reshape(a.input.shape))


def _taps(a: Arguments, sizes: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """For each tap, the cells of the padded volume that lie under it."""
    windows = window_sizes(a, sizes, a.kernel_shape)
    for tap in itertools.product(*map(range, a.kernel_shape)):
        axes = zip(tap, a.dilations, a.strides, windows, strict=True)
        yield (slice(None), slice(None), *(slice(k * d, k * d + (count - 1) * s + 1, s) for k, d, s, count in axes))


def vol2col(a: Arguments) -> Tensor:
    padded = pad(a.input, a.pads)
    return torch.stack([padded[cells] for cells in _taps(a, a.input.shape[2:])], 2).flatten(3).flatten(1, 2)


def col2vol(a: Arguments) -> Tensor:
    columns = a.columns.unflatten(1, (a.columns.shape[1] // math.prod(a.kernel_shape), math.prod(a.kernel_shape)))
    padded = pad(columns.new_zeros(*columns.shape[:2], *a.output_size), a.pads)
    for tap, cells in enumerate(_taps(a, a.output_size)):
        padded[cells] += columns[:, :, tap].reshape(padded[cells].shape)
    return pad(padded, [-cells for cells in a.pads])
