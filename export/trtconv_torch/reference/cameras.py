"""BEV pooling, and attention over several cameras."""

import torch
from torch import Tensor
from torch.nn import functional

from trtconv.operators.spec import Arguments
from trtconv_torch.reference.attention import deform_attention


def bev_pool(a: Arguments) -> Tensor:
    """A point that is skipped reads one more depth and row, which are zeros."""
    rows = a.out_rows if a.like is None else a.like.shape[0]
    lists = (a.depth_index, a.depth.shape[0]), (a.feature_index, a.features.shape[0]), (a.cells, rows)
    exists = torch.stack([(index >= 0) & (index < size) for index, size in lists]).all(0)
    if a.count is not None:
        exists = exists & (torch.arange(a.cells.shape[0], device=a.cells.device) < a.count)
    bins, pixels, cells = (torch.where(exists, index, size).long() for index, size in lists)
    products = functional.pad(a.depth, (0, 1))[bins, None] * functional.pad(a.features, (0, 0, 0, 1))[pixels]
    sums = products.new_zeros(rows + 1, products.shape[1], dtype=torch.float64).index_add(0, cells, products.double())
    return sums[:-1].to(products.dtype)


def camera_attention(a: Arguments) -> Tensor:
    (anchors, cameras), (levels, points) = a.reference.shape[2:4], a.weights.shape[4:]
    reference = a.reference[:, :, [point % anchors for point in range(points)]]
    seen = ((reference > 0) & (reference < 1)).all(4) if a.visible is None else a.visible[:, :, None] != 0
    weights = torch.where(seen.transpose(2, 3)[:, :, None, :, None], a.weights, 0)
    offset = weights.new_zeros(*weights[:, :, :, 0].shape, 2) if a.offset is None else a.offset
    each = (
        Arguments(
            value=a.value,
            spatial_shapes=a.spatial_shapes[camera],
            level_start_index=a.level_start_index[camera],
            locations=offset.flatten(3, 4),
            weights=weights[:, :, :, camera].flatten(3),
            reference=reference[:, :, None, :, camera].flatten(3),
            points_per_level=[points] * levels,
            softmax=0,
            anchors=points,
        )
        for camera in range(cameras)
    )
    return torch.stack(list(map(deform_attention, each))).sum(0)
