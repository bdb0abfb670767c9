"""Sparse voxel tensors. Rows past an output's count are zero here, and -1 in a map."""

import itertools
import math

import torch
from torch import Tensor

from trtconv.operators.spec import Arguments
from trtconv_torch.reference.fusion import epilogue


def _real(rows: Tensor, count: Tensor | None) -> Tensor:
    return rows if count is None else rows[: max(int(count), 0)]


def _is_real(size: int, count: Tensor | None, device: torch.device) -> Tensor:
    return torch.arange(size, device=device) < (size if count is None else count)


def _fitted(rows: Tensor, capacity: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, capacity - len(rows)))


def _count_and_overflow(rows: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    count, overflow = torch.tensor(
        [[min(len(rows), capacity)], [len(rows) * (len(rows) > capacity)]], device=rows.device
    ).int()
    return count, overflow


def _labels(sites: Tensor) -> Tensor:
    """Numbers the distinct rows, in their sorted order."""
    labels = sites.new_zeros(len(sites), dtype=torch.long)
    for column in sites.long().unbind(1):
        labels = (labels * 2**32 + column).unique(return_inverse=True)[1]
    return labels


def _first_rows(labels: Tensor, size: int) -> Tensor:
    """For each of `size` labels, the first row that has it, or the number of rows."""
    rows = torch.arange(labels.shape[0], device=labels.device)
    return labels.new_full((size,), labels.shape[0]).scatter_reduce(0, labels, rows, "amin")


def voxelize(a: Arguments) -> tuple[Tensor, ...]:
    clouds, length, width = a.points.shape
    corner, size, shape = (
        torch.tensor(values, device=a.points.device) for values in (a.corner, a.voxel_size, a.spatial_shape)
    )
    cells = ((a.points[..., :3].float() - corner) / size).floor().flip(2)
    inside = ((cells >= 0) & (cells < shape)).all(2) & _is_real(
        length, None if a.lengths is None else a.lengths[:, None], cells.device
    )
    sites = torch.cat([inside.nonzero()[:, :1], cells[inside].long()], 1)
    labels, order = _labels(sites).sort(stable=True)
    counts = labels.bincount()
    starts = counts.cumsum(0) - counts
    taken = torch.arange(len(labels), device=labels.device) - starts[labels] < (a.max_points or length)
    sums = a.points.new_zeros(len(counts), width, dtype=torch.float64).index_add(
        0, labels[taken], a.points[inside][order][taken].double()
    )
    means, capacity = (
        sums.to(a.points.dtype) / counts.clamp(max=a.max_points or length)[:, None],
        a.capacity or clouds * length,
    )
    return (
        _fitted(means, capacity),
        _fitted(sites[order[starts]], capacity).int(),
        *_count_and_overflow(means, capacity),
    )


def sparse_sites(a: Arguments) -> tuple[Tensor, ...]:
    """In the order in which the input's rows first reach them, each with its taps in their order."""
    inputs = _real(a.coordinates, a.count).long()
    stride, pad, dilation, shape = (
        inputs.new_tensor(values) for values in (a.strides, a.pads[: len(a.strides)], a.dilations, a.spatial_shape)
    )
    if a.rule == "minkowski":
        sites, capacity = torch.cat([inputs[:, :1], inputs[:, 1:] // stride * stride], 1), len(a.coordinates)
    else:
        reach = (
            inputs[:, None, 1:]
            + pad
            - inputs.new_tensor(list(itertools.product(*map(range, a.kernel_shape)))) * dilation
        )
        exists = ((reach % stride == 0) & (reach >= 0) & (reach // stride < shape)).all(2)
        sites = torch.cat([inputs[exists.nonzero()[:, 0], :1], (reach // stride)[exists]], 1)
        capacity = a.capacity or 2 * len(a.coordinates if a.like is None else a.like)
    first = _first_rows(_labels(sites), len(sites))
    sites = sites[first[first < len(sites)].sort().values]
    return _fitted(sites, capacity).int(), *_count_and_overflow(sites, capacity)


def sparse_map(a: Arguments) -> Tensor:
    """Of several rows at one site, the first is the neighbour."""
    inputs, outputs = _real(a.inputs, a.input_count).long(), _real(a.outputs, a.output_count).long()
    stride, pad, dilation = (inputs.new_tensor(values) for values in (a.strides, a.pads[: len(a.strides)], a.dilations))
    result = inputs.new_full((math.prod(a.kernel_shape), len(a.outputs)), -1)
    for tap, place in enumerate(itertools.product(*map(range, a.kernel_shape))):
        shift = inputs.new_tensor(place) * dilation - pad
        wanted = (outputs[:, 1:] - shift) // stride if a.transposed else outputs[:, 1:] * stride + shift
        labels = _labels(torch.cat([inputs, torch.cat([outputs[:, :1], wanted], 1)]))
        rows = _first_rows(labels[: len(inputs)], len(labels))[labels[len(inputs) :]]
        exists = (wanted * stride + shift == outputs[:, 1:]).all(1) if a.transposed else True
        result[tap, : len(outputs)] = torch.where((rows < len(inputs)) & exists, rows, -1)
    return result.int()


def _neighbours(a: Arguments, absent: float) -> tuple[Tensor, Tensor, Tensor]:
    """The features with one more row for absent neighbours, the map into those, and which entries are real."""
    exists = (a.map >= 0) & (a.map < a.features.shape[0]) & _is_real(a.map.shape[1], a.count, a.map.device)
    return (
        torch.nn.functional.pad(a.features, (0, 0, 0, 1), value=absent),
        torch.where(exists, a.map, a.features.shape[0]).long(),
        exists,
    )


def sparse_conv(a: Arguments) -> Tensor:
    features, rows, _ = _neighbours(a, 0)
    # Most rows are padding, and are left out. The gradient is traced, so there no shape may depend on the count.
    taken = rows if torch.is_grad_enabled() else _real(rows.T, a.count).T
    sums = sum((features[taken[tap]] @ a.weight[:, tap].T for tap in range(rows.shape[0])), features.new_zeros(()))
    sums = torch.nn.functional.pad(sums, (0, 0, 0, rows.shape[1] - taken.shape[1]))
    return torch.where(_is_real(rows.shape[1], a.count, rows.device)[:, None], epilogue(a, sums), 0)


def sparse_pool(a: Arguments) -> Tensor:
    features, rows, exists = _neighbours(a, -math.inf)
    return torch.where(exists.any(0)[:, None], features[rows].max(0).values, 0)


def to_dense(a: Arguments) -> Tensor:
    """Sites outside are left out. Of several rows at one site, the first is taken."""
    sizes, rows = (a.batch_size, *a.spatial_shape), a.features.shape[0]
    cell, inside = torch.zeros_like(a.coordinates[:, 0]).long(), _is_real(rows, a.count, a.features.device)
    for column, size in zip(a.coordinates.unbind(1), sizes, strict=True):
        cell, inside = cell * size + column, inside & (column >= 0) & (column < size)
    owners = _first_rows(torch.where(inside, cell, math.prod(sizes)), math.prod(sizes) + 1)[:-1]
    return torch.nn.functional.pad(a.features, (0, 0, 0, 1))[owners].unflatten(0, sizes).movedim(-1, 1)
