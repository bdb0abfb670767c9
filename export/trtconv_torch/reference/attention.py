"""Multi-scale deformable attention."""

import itertools

import torch
from torch import Tensor

from trtconv.operators.spec import Arguments


def _positions(a: Arguments, level: int, locations: Tensor, size: Tensor) -> Tensor:
    """Of one level's points, as (x, y) in pixels. They are FP64, in which a wide map loses nothing to the product."""
    locations, points = locations.double(), locations.shape[3]
    if a.reference is None:
        return locations * size - 0.5
    reference = a.reference[:, :, level % a.reference.shape[2], None, None].double()
    if a.anchors == 1 and reference.shape[4] == 4:
        return (reference[..., :2] + locations / points * reference[..., 2:] * a.offset_scale) * size - 0.5
    anchors = reference[:, :, :, 0].unflatten(3, (a.anchors, 2))[:, :, :, [p % a.anchors for p in range(points)]]
    return anchors * size - 0.5 + locations


def deform_attention(a: Arguments) -> Tensor:
    """A level that does not fit the value gives nothing, and nor does a position that is infinite or NaN."""
    batch, tokens, heads, channels = a.value.shape
    queries = a.weights.shape[1]
    value = torch.nn.functional.pad(a.value.transpose(1, 2), (0, 0, 0, 1))  # The last token is the zero outside.
    weights = a.weights.softmax(3) if a.softmax else a.weights
    levels = zip(a.locations.split(a.points_per_level, 3), weights.split(a.points_per_level, 3), strict=True)
    sums = a.value.new_zeros(())
    for level, (locations, shares) in enumerate(levels):
        size, start = a.spatial_shapes[level].flip(0).long(), a.level_start_index[level].long()
        fits = (size > 0).all() & (size <= 2**24).all() & (start >= 0) & (start + size[0] * size[1] <= tokens)
        at = _positions(a, level, locations, size)
        usable = (at.abs() < 2**30).all(4) & fits
        at = torch.where(usable[..., None], at, 0)
        whole = at.floor()
        fraction = (at - whole).to(value.dtype)
        for right, down in itertools.product((0, 1), repeat=2):
            x, y = whole[..., 0].long() + right, whole[..., 1].long() + down
            inside = usable & (x >= 0) & (x < size[0]) & (y >= 0) & (y < size[1])
            token = torch.where(inside, start + y * size[0] + x, tokens).transpose(1, 2).flatten(2)
            read = value.gather(2, token[..., None].expand(-1, -1, -1, channels))
            share = shares * (fraction[..., 0] if right else 1 - fraction[..., 0])
            share = share * (fraction[..., 1] if down else 1 - fraction[..., 1])
            read = read.reshape(batch, heads, queries, locations.shape[3], channels)
            sums = sums + (share.transpose(1, 2)[..., None] * read).sum(3)
    return sums.transpose(1, 2).reshape(batch, queries, heads * channels)
