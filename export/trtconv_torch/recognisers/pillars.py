"""mmcv's voxelisation, and the pillar layers of OpenPCDet and mmdet3d."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trtconv_torch.ops.voxels import hard_voxelize
from trtconv_torch.recognisers.tables import GLOBALS, layer
from trtconv_torch.sparse_tensor import SparseTensor


def _voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Any:
    if -1 not in (max_points, max_voxels):
        found = hard_voxelize(points, voxel_size, coors_range, max_points=max_points, keep_voxels=max_voxels)
        return found.points, found.indices[:, 1:], found.num_points
    found = hard_voxelize(points, voxel_size, coors_range)  # Dynamic voxelisation gives each point's site.
    rows = found.voxel_of_point
    sites = torch.cat([found.indices.new_full((1, 4), -1), found.indices])
    return sites.index_select(0, rows + 1)[:, 1:]


def _if_mmcv(original: Any) -> Any:
    """Forks with an extension of their own keep the name, and some order the coordinates otherwise."""
    home = sys.modules.get(getattr(getattr(original, "__self__", None), "__module__", ""))
    return _voxelization if hasattr(home, "ext_module") else original


GLOBALS["voxelization"] = _if_mmcv


def _scatter(features: Tensor, indices: Tensor, shape: Sequence[int], batch_size: Any) -> Tensor:
    """[batch, C * depth, height, width]"""
    if features.dim() == 1:  # The model squeezed a single pillar.
        features = features[None]
    if shape[0] == 1:
        return SparseTensor(
            features, torch.cat([indices[:, :1], indices[:, 2:]], 1).int(), shape[1:], batch_size
        ).dense()
    return SparseTensor(features, indices.int(), shape, batch_size).dense().flatten(1, 2)


@layer("PointPillarScatter", "nx", "ny", "nz")
@layer("PointPillarScatter3d", "nx", "ny", "nz")
def _openpcdet_scatter(module: Any, batch_dict: dict[str, Any], **_: Any) -> dict[str, Any]:
    rows, shape = (batch_dict["pillar_features"], batch_dict["voxel_coords"]), (module.nz, module.ny, module.nx)
    batch_dict["spatial_features"] = _scatter(*rows, shape, batch_dict.get("batch_size", 1))
    return batch_dict


@layer("PointPillarsScatter", "nx", "ny", "in_channels")
def _mmdet3d_scatter(module: Any, voxel_features: Tensor, coors: Tensor, batch_size: Any = None) -> Tensor:
    if batch_size is None:  # The first column is not read.
        coors, batch_size = functional.pad(coors[:, 1:], (1, 0)), 1
    return _scatter(voxel_features, coors, (1, module.ny, module.nx), batch_size)


@layer("PFNLayer", "part", "last_vfe", "use_norm")
def _pillar_features(module: Any, inputs: Tensor) -> Tensor:
    """OpenPCDet's own cuts the pillars into parts if there are many."""
    x = module.linear(inputs)
    x = (module.norm(x.transpose(1, 2)).transpose(1, 2) if module.use_norm else x).relu()
    largest = x.amax(1, keepdim=True)
    return largest if module.last_vfe else torch.cat([x, largest.expand_as(x)], 2)
