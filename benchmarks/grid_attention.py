"""Deformable attention as models write it, with `grid_sample`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

Sizes = Sequence[tuple[int, int]]


def attention_by_grid(
    value: Tensor,
    spatial_shapes: Sizes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    points_per_level: list[int],
) -> Tensor:
    """With the points of all levels on one axis. It computes in the value's type."""
    batch, _, heads, _ = value.shape
    levels = value.split([height * width for height, width in spatial_shapes], 1)
    grids = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1).split(points_per_level, 2)
    samples = [
        functional.grid_sample(level.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, size), grid, align_corners=False)
        for level, size, grid in zip(levels, spatial_shapes, grids, strict=True)
    ]
    sums = (torch.cat(samples, 3) * attention_weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return sums.unflatten(0, (batch, heads)).flatten(1, 2).transpose(1, 2)


def locations_from(
    reference: Tensor, offsets: Tensor, spatial_shapes: Sizes, points_per_level: list[int], offset_scale: float = 0.5
) -> Tensor:
    """From points or boxes [batch, queries, levels or 1, 2 or 4]."""
    counts = torch.tensor(points_per_level, device=offsets.device)
    level = torch.arange(len(counts), device=offsets.device).repeat_interleave(counts)
    reference = reference.expand(-1, -1, len(counts), -1)[:, :, None, level]
    if reference.shape[4] == 2:
        return reference + offsets / offsets.new_tensor(spatial_shapes).flip(1)[level]
    return reference[..., :2] + offsets / counts[level, None] * reference[..., 2:] * offset_scale
