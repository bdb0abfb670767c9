"""A generated room, and the MinkUNet18 that labels its voxels."""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from samples.demo import Sample
from samples.weights import calibrate
from trtconv_torch import SparseTensor
from trtconv_torch.nn import MinkowskiConvolution, MinkowskiConvolutionTranspose, SparseModule, SparseSequential

_VOXEL_METRES = 0.02


def _faces(generator: np.random.Generator, size: NDArray[np.float64], covered: int) -> NDArray[np.float64]:
    """Points on the sides of a box, and on its bottom (0) or top (1)."""
    faces = []
    for axis, side in ((0, 0), (0, 1), (1, 0), (1, 1), (2, covered)):
        points = generator.uniform(0, size, (round(1.4 * size.prod() / size[axis] / _VOXEL_METRES**2), 3))
        points[:, axis] = side * size[axis]
        faces.append(points)
    return np.concatenate(faces)


def _turned(points: NDArray[np.float64], angle: float) -> NDArray[np.float64]:
    return points @ np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]])


def voxels(rows: int = 150_000, seed: int = 0) -> NDArray[np.int32]:
    """Unique int32 rows of (batch, x, y, z) in random order: a scan of a floor, walls and furniture at 2 cm.

    Nothing is aligned with the grid and the scan has noise, since flat faces would flatter a kernel that skips taps.
    """
    generator = np.random.default_rng(seed)
    scale = (rows / 150_000) ** 0.5
    room = np.array([5.0, 4.0, 2.4]) * scale
    parts = [_faces(generator, room, 0)]
    for _ in range(8):
        box = _faces(generator, generator.uniform(0.3, 1.1, 3) * scale, 1)
        parts.append(_turned(box, generator.uniform(0, np.pi / 2)) + generator.uniform(0.2, 0.7, 3) * room * (1, 1, 0))
    points = _turned(np.concatenate(parts), 0.3)
    points += generator.normal(0, 0.002, points.shape) + np.array([0, 0, 0.01]) * points[:, :1]
    cells = np.unique(np.floor(points / _VOXEL_METRES).astype(np.int32), axis=0)
    lowest = cells[np.argsort(cells[:, 2], kind="stable")[:rows]]
    return np.pad(generator.permutation(lowest), ((0, 0), (1, 0)))


def _normed(layer: SparseModule, channels: int, *more: nn.Module) -> SparseSequential:
    return SparseSequential(layer, nn.BatchNorm1d(channels), *more)


class BasicBlock(SparseModule):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.first = _normed(MinkowskiConvolution(before, after, 3), after, nn.ReLU())
        self.second = _normed(MinkowskiConvolution(after, after, 3), after)
        self.shortcut = nn.Identity() if before == after else _normed(MinkowskiConvolution(before, after, 1), after)
        nn.init.constant_(self.second.get_parameter("1.weight"), 0.3)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x.replace_feature(torch.relu(self.second(self.first(x)).features + self.shortcut(x).features))


def _blocks(before: int, after: int) -> SparseSequential:
    return SparseSequential(BasicBlock(before, after), BasicBlock(after, after))


class MinkUNet18(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 32, 64, 128, 256, 256, 128, 96, 96), classes: int = 20) -> None:
        super().__init__()
        depth = len(widths) // 2
        self.stem = _normed(MinkowskiConvolution(3, widths[0], 5), widths[0], nn.ReLU())
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for before, after in itertools.pairwise(widths[: depth + 1]):
            halve = _normed(MinkowskiConvolution(before, before, 2, 2), before, nn.ReLU())
            self.down.append(SparseSequential(halve, _blocks(before, after)))
        for (before, after), skipped in zip(itertools.pairwise(widths[depth:]), widths[:depth][::-1], strict=True):
            self.up.append(_normed(MinkowskiConvolutionTranspose(before, after, 2, 2), after, nn.ReLU()))
            self.merge.append(_blocks(after + skipped, after))
        self.head = MinkowskiConvolution(widths[-1], classes, 1, bias=True)

    def forward(self, colours: Tensor, coordinates: Tensor) -> Tensor:
        x, skips = self.stem(SparseTensor(colours, coordinates)), []
        for stage in self.down:
            skips.append(x.features)
            x = stage(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = up(x)
            x = merge(x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
        return self.head(x).features


def scan(rows: int, seed: int = 0) -> dict[str, Tensor]:
    coordinates = torch.from_numpy(voxels(rows, seed))
    return {"colours": torch.rand(len(coordinates), 3), "coordinates": coordinates}


def minkunet(rows: int = 150_000) -> Sample:
    torch.manual_seed(0)
    model = MinkUNet18()
    calibrate(model, list(scan(min(rows, 10_000), 1).values()))
    return Sample("minkunet", model, scan(rows))
