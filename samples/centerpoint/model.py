"""Voxelisation, a sparse residual backbone, a bird's-eye neck and the detection heads, as one model."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from samples.centerpoint import scene
from samples.demo import Sample
from samples.weights import calibrate
from trtconv_torch import SparseTensor, ops
from trtconv_torch.nn import SparseConv3d, SparseModule, SparseSequential, SubMConv3d


def _activated(layer: SparseModule, channels: int) -> SparseSequential:
    return SparseSequential(layer, nn.BatchNorm1d(channels), nn.ReLU())


class Residual(SparseModule):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _activated(SubMConv3d(channels, channels, 3, bias=False), channels)
        self.second = SparseSequential(SubMConv3d(channels, channels, 3, bias=False), nn.BatchNorm1d(channels))
        nn.init.constant_(self.second.get_parameter("1.weight"), 0.3)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x.replace_feature(torch.relu(self.second(self.first(x)).features + x.features))


class CenterPoint(nn.Module):
    def __init__(self, point_range: Sequence[float] = scene.RANGE_METRES, classes: int = 10) -> None:
        super().__init__()
        self.point_range, widths = point_range, (16, 32, 64, 128)
        self.backbone = SparseSequential(_activated(SubMConv3d(4, 16, 3, bias=False), 16), Residual(16), Residual(16))
        for before, after in itertools.pairwise(widths):
            self.backbone.extend(
                [_activated(SparseConv3d(before, after, 3, 2, 1, bias=False), after), Residual(after), Residual(after)]
            )
        self.backbone.append(_activated(SparseConv3d(128, 128, (3, 1, 1), (2, 1, 1), bias=False), 128))
        self.neck = nn.Sequential(nn.Conv2d(256, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU())
        self.heads = nn.ModuleDict(
            {name: nn.Conv2d(64, channels, 3, padding=1) for name, channels in (("heatmap", classes), ("boxes", 8))}
        )

    def forward(self, points: Tensor, count: Tensor) -> dict[str, Tensor]:
        """`points` holds x, y, z and intensity, and its rows from `count` on are padding."""
        voxels = ops.voxelize(points, scene.VOXEL_METRES, self.point_range, count, max_points=10)
        features = self.neck(self.backbone(voxels).dense().flatten(1, 2))
        return {name: head(features) for name, head in self.heads.items()}


def cloud(rows: int, seed: int = 0, sweeps: int = 10) -> dict[str, Tensor]:
    """A scene of at most `rows` points, padded to that with NaN."""
    found = np.random.default_rng(seed).permutation(scene.points(seed, sweeps))[:rows]
    points = torch.full((rows, 4), torch.nan)
    points[: len(found)] = torch.cat([torch.from_numpy(found), torch.rand(len(found), 1)], 1)
    return {"points": points, "count": torch.tensor([len(found)], dtype=torch.int32)}


def sample(rows: int = 350_000, reach: float = 54) -> Sample:
    torch.manual_seed(0)
    model = CenterPoint((-reach, -reach, -5, reach, reach, 3.2))
    calibrate(model, list(cloud(min(rows, 30_000)).values()))
    return Sample("centerpoint", model, cloud(rows))
