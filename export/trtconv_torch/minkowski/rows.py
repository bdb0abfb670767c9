"""Moves rows of features between sets of sites, in ways that hold for the padded rows of an engine too."""

import torch
from torch import Tensor

from trtconv_torch.minkowski.windows import single_tap
from trtconv_torch.sparse_tensor import Sites

Stride = tuple[int, ...]


def listed(coordinates: Tensor, count: Tensor | None = None, stride: Stride | None = None) -> Sites:
    """Sites as they are given, among which some may be equal."""
    return Sites(coordinates, count, None, stride or (1,) * (coordinates.shape[1] - 1), coordinates)


def distinct(sites: Sites, stride: Stride) -> Sites:
    """In the order in which they first occur."""
    tap = single_tap(len(stride))
    found = listed(sites.coordinates, sites.count).snapped(tap.stride, tap)
    return listed(found.coordinates, found.count, stride)


def cells(coordinates: Tensor, stride: Stride) -> Sites:
    """The site that each point rounds down to."""
    if set(stride) != {1}:
        step = torch.tensor([1, *stride], dtype=coordinates.dtype, device=coordinates.device)
        coordinates = coordinates.div(step, rounding_mode="floor") * step
    return listed((coordinates.floor() if coordinates.is_floating_point() else coordinates).int())


def places(source: Sites, target: Sites) -> Tensor:
    """[1, rows]: for each target, the first row of the source at its site, or -1."""
    return target.map_from(source, single_tap(len(source.tensor_stride)))


def take(features: Tensor, rows: Tensor, target: Sites) -> Tensor:
    """Zeros where `rows`, which is [1, rows], holds -1."""
    return torch.ops.trtconv.sparse_pool(features, rows, target.count)


def move(features: Tensor, source: Sites, target: Sites) -> Tensor:
    return take(features, places(source, target), target)


def reduce(features: Tensor, source: Sites, index: Tensor, base: Tensor, reduction: str) -> Tensor:
    """The "sum", "mean" or "max" of the rows that `index` sends to each row of `base`, which stays if none come."""
    return torch.ops.trtconv.scatter_rows(base, features, index, source.count, reduction=reduction)


def frames(sites: Sites) -> Tensor:
    return sites.coordinates[:, 0]


def spread(by_frame: Tensor, target: Sites) -> Tensor:
    """Gives each site the row of its frame."""
    return take(by_frame, frames(target)[None], target)
