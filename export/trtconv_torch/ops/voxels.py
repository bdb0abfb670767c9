"""From points to voxels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trtconv.operators.shapes import require
from trtconv_torch.sparse_tensor import SparseTensor, counted


class Voxels(NamedTuple):
    """What `hard_voxelize` gives.

    Attributes:
        points: [voxels, max_points, features]: each voxel's first points, and then zeros.
        indices: int32 [voxels, 4]: the cloud, z, y and x.
        num_points: int32 [voxels]: how many of each voxel's points are real.
        voxel_of_point: int32, shaped as the points without their features: each one's row, or -1.
        count: While a graph is exported or captured, how many rows are real. Otherwise they all are.
    """

    points: Tensor
    indices: Tensor
    num_points: Tensor
    voxel_of_point: Tensor
    spatial_shape: list[int]
    count: Tensor | None  # type: ignore[assignment]


def _arguments(
    points: Tensor, voxel_size: Sequence[float], point_range: Sequence[float], lengths: Tensor | None, max_voxels: int
) -> dict[str, Any]:
    require(
        len(voxel_size) == 3 and len(point_range) == 6 and min(voxel_size) > 0,
        "voxelize takes three positive sizes and a range of six numbers",
    )
    return {
        "points": (points[None] if points.dim() == 2 else points).detach(),
        "lengths": None if lengths is None else lengths.reshape(-1).int(),
        "spatial_shape": [round((point_range[axis + 3] - point_range[axis]) / voxel_size[axis]) for axis in (2, 1, 0)],
        "corner": list(map(float, point_range[:3])),
        "voxel_size": list(map(float, voxel_size)),
        "capacity": max_voxels if torch.compiler.is_exporting() else 0,
    }


def voxelize(
    points: Tensor,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    lengths: Tensor | None = None,
    *,
    max_points: int = 0,
    max_voxels: int = 0,
    keep_voxels: int = 0,
) -> SparseTensor:
    """The mean of the points in each voxel, in the order of (cloud, z, y, x). Points outside the range are left out.

    Args:
        points: [clouds, points, features] or [points, features]. The first three features are x, y and z.
        voxel_size: Along x, y and z.
        point_range: The least x, y and z, and then the greatest.
        lengths: For each cloud, how many of its points are real.
        max_points: If not zero, a voxel takes only its first so many points.
        max_voxels: If not zero, an engine's capacity of voxels. More is an overflow.
        keep_voxels: If not zero, the voxels come in the order of their first points, and each cloud drops those after
            so many, as in spconv and mmcv.
    """
    arguments = _arguments(points, voxel_size, point_range, lengths, max_voxels)
    if not keep_voxels:
        means, indices, count, _ = torch.ops.trtconv.voxelize(**arguments, max_points=max_points)
    else:
        voxels, indices, sizes, voxel_of_point, count, _ = torch.ops.trtconv.hard_voxelize(
            **arguments, max_points=max_points or 1, keep_voxels=keep_voxels
        )
        if max_points:
            means = voxels.sum(1) / sizes[:, None]
        else:
            rows = arguments["points"].flatten(0, 1).to(voxels.dtype)
            means = torch.ops.trtconv.scatter_rows(voxels[:, 0], rows, voxel_of_point.flatten(), None, count, "mean")
    return SparseTensor(means.to(points.dtype), indices, arguments["spatial_shape"], len(arguments["points"]), count)


def hard_voxelize(
    points: Tensor,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    lengths: Tensor | None = None,
    *,
    max_points: int = 1,
    max_voxels: int = 0,
    keep_voxels: int = 0,
) -> Voxels:
    """The points of each voxel, and the voxel of each point. The arguments and the rows are those of `voxelize`."""
    arguments = _arguments(points, voxel_size, point_range, lengths, max_voxels)
    voxels, indices, sizes, voxel_of_point, count, _ = torch.ops.trtconv.hard_voxelize(
        **arguments, max_points=max_points, keep_voxels=keep_voxels
    )
    voxels, kept = counted(voxels.to(points.dtype), count)
    indices, sizes = (counted(rows, count, voxels)[0] for rows in (indices, sizes))
    voxel_of_point = voxel_of_point[0] if points.dim() == 2 else voxel_of_point
    return Voxels(voxels, indices, sizes, voxel_of_point, arguments["spatial_shape"], kept)
