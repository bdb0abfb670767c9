"""Direct max pooling, Flex-Convolution and kNN."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtconv.operators.spec import Arguments
from trtconv_torch.reference.fusion import epilogue


def direct_max_pool(a: Arguments) -> tuple[Tensor, Tensor]:
    (input_rows, channels), pairs = a.features.shape, a.in_map.shape[0]
    rows = a.out_rows if a.like is None else a.like.shape[0]
    # A pair that is out of range goes from an extra input row to an extra output row.
    real = (a.in_map >= 0) & (a.in_map < input_rows) & (a.out_map >= 0) & (a.out_map < rows)
    features, sources = pad(a.features, (0, 0, 0, 1)), torch.where(real, a.in_map, input_rows).long()
    targets = torch.where(real, a.out_map, rows).long()[:, None].expand(-1, channels)
    values = features.detach()[sources]
    largest = values.new_full((rows + 1, channels), -math.inf).scatter_reduce(0, targets, values, "amax")
    wins = (values == largest.gather(0, targets)) | values.isnan()
    numbers = torch.where(wins, torch.arange(pairs, device=values.device)[:, None], pairs)
    first = numbers.new_full((rows + 1, channels), pairs).scatter_reduce(0, targets, numbers, "amin")[:rows]
    winners = pad(sources, (0, 1), value=input_rows)[first]
    argmax = winners if a.argmax_rows else winners * channels + torch.arange(channels, device=values.device)
    return features.gather(0, winners), torch.where(first < pairs, argmax, -1).int()


def _edges(neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """The neighbours, with an extra point for those out of range, and which are real."""
    exists = (neighbours >= 0) & (neighbours < neighbours.shape[2])
    return torch.where(exists, neighbours, neighbours.shape[2]).long(), exists


def _at(values: Tensor, points: Tensor, absent: float = 0) -> Tensor:
    return pad(values, (0, 1), value=absent).gather(2, points[:, None].expand(-1, values.shape[1], -1))


def flex_conv(a: Arguments) -> Tensor:
    neighbours, _ = _edges(a.neighbours)
    clouds, channels, size = a.features.shape
    sums = a.features.new_zeros(clouds, a.weight.shape[1] * channels, size + 1)
    for points in neighbours.unbind(1):
        distances = torch.where(points[:, None] < size, _at(a.positions, points) - a.positions, 0)
        factors = pad(distances, (0, 0, 0, 1), value=1)
        terms = (factors[:, :, None] * (a.features if a.transposed else _at(a.features, points))[:, None]).flatten(1, 2)
        sums = (
            sums.scatter_add(2, points[:, None].expand_as(terms), terms) if a.transposed else sums + pad(terms, (0, 1))
        )
    return epilogue(a, a.weight.flatten(1) @ sums[..., :size])


def flex_pool(a: Arguments) -> Tensor:
    neighbours, exists = _edges(a.neighbours)
    values = _at(a.features, neighbours.flatten(1), -math.inf).unflatten(2, neighbours.shape[1:])
    return torch.where(exists.any(1, keepdim=True), values.max(2).values, 0)


def knn(a: Arguments) -> Tensor:
    """A cloud of fewer than k points is filled up with -1."""
    clouds, _, size = a.positions.shape
    result = torch.full((clouds, a.k, size), -1, dtype=torch.int32, device=a.positions.device)
    for points in torch.arange(size, device=result.device).split(max(1, 2**22 // max(clouds * size, 1))):
        distances = a.positions.new_zeros(clouds, len(points), size)
        for axis in a.positions.unbind(1):
            distances += (axis[:, None] - axis[:, points, None]).square()
        distances[:, torch.arange(len(points)), points] = -1
        result[:, : min(a.k, size), points] = distances.argsort(dim=2, stable=True)[..., : a.k].mT.int()
    return result
