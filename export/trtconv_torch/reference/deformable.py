"""The deformable operators."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trtconv.operators.spec import Arguments
from trtconv_torch.reference.fusion import epilogue


def interpolate(maps: Tensor, bases: Sequence[Tensor], offsets: Sequence[Tensor]) -> Tensor:
    """Reads `maps` [N, G, C, *sizes] at base + offset, [N, G, P] an axis, with zero outside. Gives [N, G, C, P]."""
    sizes = maps.shape[3:]
    flat = torch.nn.functional.pad(maps.flatten(3), (0, 1))  # The last cell is the zero outside.
    usable = torch.stack([offset.abs() < 2**30 for offset in offsets]).all(0)
    offsets = [torch.where(usable, offset, 0) for offset in offsets]
    result = maps.new_zeros(())
    for corner in itertools.product((0, 1), repeat=len(sizes)):
        index, weight, inside = torch.zeros_like(usable, dtype=torch.long), maps.new_ones(()), usable
        for side, size, base, offset in zip(corner, sizes, bases, offsets, strict=True):
            whole = offset.floor()
            cell = base + whole.long() + side
            index = index * size + cell
            weight = weight * (offset - whole if side else 1 - (offset - whole))
            inside = inside & (cell >= 0) & (cell < size)
        index = torch.where(inside, index, flat.shape[3] - 1)
        result = result + weight.unsqueeze(2) * flat.gather(3, index.unsqueeze(2).expand(-1, -1, flat.shape[2], -1))
    return result


def window_origins(a: Arguments, sizes: Sequence[int]) -> list[Tensor]:
    """For each axis, where every output pixel's window starts."""
    steps = [
        torch.arange(size, device=a.input.device) * a.strides[axis] - a.pads[axis] for axis, size in enumerate(sizes)
    ]
    return [origin.flatten() for origin in torch.meshgrid(*steps, indexing="ij")]


def deform_conv(a: Arguments) -> Tensor:
    batch, channels = a.input.shape[:2]
    columns, _, *kernel = a.weight.shape
    sizes, rank, taps = a.offset.shape[2:], len(kernel), math.prod(kernel)
    pixels, offset_channels = math.prod(sizes), a.offset_group * taps * rank
    offset = a.offset[:, :offset_channels].reshape(batch, a.offset_group, taps, rank, pixels)
    mask = a.offset[:, offset_channels:] if a.joint_mask else a.mask
    if mask is not None:
        mask = a.mask_gain * (mask.sigmoid() if a.mask_sigmoid else mask).reshape(
            batch, a.offset_group, taps, 1, pixels
        )

    maps = a.input.unflatten(1, (a.offset_group, channels // a.offset_group))
    weight = a.weight.reshape(a.group, columns // a.group, channels // a.group, taps)
    origins = window_origins(a, sizes)
    sums = a.input.new_zeros(())
    for tap, place in enumerate(itertools.product(*map(range, kernel))):
        bases = [origin + step * dilation for origin, step, dilation in zip(origins, place, a.dilations, strict=True)]
        samples = interpolate(maps, bases, offset[:, :, tap].unbind(2))
        if mask is not None:
            samples = samples * mask[:, :, tap]
        sums = sums + weight[..., tap] @ samples.reshape(batch, a.group, channels // a.group, pixels)
    return epilogue(a, sums.reshape(batch, columns, *sizes))


def sampled_taps(a: Arguments) -> list[tuple[int, int]]:
    """The (y, x) in the window of each of `deform_sample`'s taps."""
    places = [(y, x) for x in range(a.kernel_shape[1]) for y in range(a.kernel_shape[0])]
    if a.remove_center:
        del places[len(places) // 2]
    return places


def deform_sample(a: Arguments) -> Tensor:
    batch, height, width, channels = a.input.shape
    sizes = a.offset.shape[1:3]
    places = sampled_taps(a)
    taps, pixels = len(places), math.prod(sizes)

    def by_group(values: Tensor, count: int) -> Tensor:
        return values[..., : a.group * count].reshape(batch, pixels, a.group, count).permute(3, 0, 2, 1)

    offset, mask = (
        by_group(a.offset, 3 * taps).split([2 * taps, taps])
        if a.mask is None
        else (by_group(a.offset, 2 * taps), by_group(a.mask, taps))
    )
    if a.softmax:
        mask = mask.softmax(0)
    maps = a.input.permute(0, 3, 1, 2).reshape(batch, a.group, channels // a.group, height, width)
    centres = [dilation * (size - 1) // 2 for dilation, size in zip(a.dilations, a.kernel_shape, strict=True)]
    bases = [origin + centre for origin, centre in zip(window_origins(a, sizes), centres, strict=True)]
    sums = a.input.new_zeros(())
    for tap, place in enumerate(places):
        moves = [
            (place[axis] * a.dilations[axis] - centres[axis] + offset[2 * tap + 1 - axis]) * a.offset_scale
            for axis in (0, 1)
        ]
        sums = sums + mask[tap].unsqueeze(2) * interpolate(maps, bases, moves)
    return sums.permute(0, 3, 1, 2).reshape(batch, *sizes, channels)
