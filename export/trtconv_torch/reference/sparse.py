"""Sparse voxel tensors. Rows past an output's count are zero here, and -1 in a map."""

import itertools
import math

import torch
from torch import Tensor

from trtconv.operators.sparse import LINE_TAPS, OPEN, cell_words
from trtconv.operators.spec import Arguments
from trtconv_torch.reference.fusion import epilogue


def _real(rows: Tensor, count: Tensor | None) -> Tensor:
    return rows if count is None else rows[: max(int(count), 0)]


def _is_real(size: int, count: Tensor | None, device: torch.device) -> Tensor:
    return torch.arange(size, device=device) < (size if count is None else count)


def _fitted(rows: Tensor, capacity: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0) * (rows.dim() - 1) + (0, capacity - rows.shape[0]))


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


def _ranks(labels: Tensor) -> Tensor:
    """For each row, how many earlier ones have its label."""
    ordered, order = labels.sort(stable=True)
    return order.argsort() - torch.searchsorted(ordered, labels)


def _sites_of_points(a: Arguments) -> tuple[Tensor, Tensor]:
    """Which points lie on the grid, and the sites of those."""
    length = a.points.shape[1]
    corner, size, shape = (
        torch.tensor(values, device=a.points.device) for values in (a.corner, a.voxel_size, a.spatial_shape)
    )
    cells = ((a.points[..., :3].float() - corner) / size).floor().flip(2)
    inside = ((cells >= 0) & (cells < shape)).all(2) & _is_real(
        length, None if a.lengths is None else a.lengths[:, None], cells.device
    )
    return inside, torch.cat([inside.nonzero()[:, :1], cells[inside].long()], 1)


def voxelize(a: Arguments) -> tuple[Tensor, ...]:
    (clouds, length, width), (inside, sites) = a.points.shape, _sites_of_points(a)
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


def hard_voxelize(a: Arguments) -> tuple[Tensor, ...]:
    (clouds, length, width), (inside, sites) = a.points.shape, _sites_of_points(a)
    labels, capacity = _labels(sites), a.capacity or clouds * (a.keep_voxels or length)
    firsts = _first_rows(labels, len(labels.unique()))
    if a.keep_voxels:
        firsts = firsts.sort().values
        firsts = firsts[_ranks(sites[firsts, 0]) < a.keep_voxels]
    rows = torch.full_like(labels, -1)
    rows[labels[firsts[:capacity]]] = torch.arange(min(len(firsts), capacity), device=rows.device)
    rows, slots = rows[labels], _ranks(labels)
    taken = (rows >= 0) & (slots < a.max_points)
    voxels = a.points.new_zeros(capacity, a.max_points, width)
    voxels[rows[taken], slots[taken]] = a.points[inside][taken]
    return (
        voxels,
        _fitted(sites[firsts], capacity).int(),
        rows[taken].bincount(minlength=capacity).int(),
        torch.full_like(inside, -1, dtype=torch.long).masked_scatter(inside, rows).int(),
        *_count_and_overflow(firsts, capacity),
    )


def sparse_sites(a: Arguments) -> tuple[Tensor, ...]:
    """In the order in which the input's rows first reach them, each with its taps in their order."""
    inputs = _real(a.coordinates, a.count).long()
    stride, pad, dilation, shape = (
        inputs.new_tensor(values) for values in (a.strides, a.pads[: len(a.strides)], a.dilations, a.spatial_shape)
    )
    shifts = inputs.new_tensor(list(itertools.product(*map(range, a.kernel_shape)))) * dilation - pad
    capacity = a.capacity or 2 * len(a.coordinates if a.like is None else a.like)
    if a.transposed:
        reach = inputs[:, None, 1:] * stride + shifts
        exists = (((reach >= 0) & (reach < shape)) | (a.rule == "minkowski")).all(2)
        sites = torch.cat([inputs[exists.nonzero()[:, 0], :1], reach[exists]], 1)
    elif a.rule == "minkowski":
        sites, capacity = (
            torch.cat([inputs[:, :1], inputs[:, 1:] // stride * stride], 1),
            a.capacity if a.capacity > 0 else len(a.coordinates),
        )
    else:
        reach = inputs[:, None, 1:] - shifts
        exists = ((reach % stride == 0) & (reach >= 0) & (reach // stride < shape)).all(2)
        sites = torch.cat([inputs[exists.nonzero()[:, 0], :1], (reach // stride)[exists]], 1)
    first = _first_rows(_labels(sites), len(sites))
    sites = sites[first[first < len(sites)].sort().values]
    if capacity == OPEN:  # Standard nodes cannot all take an empty tensor.
        capacity = max(len(sites), 1)
    return _fitted(sites, capacity).int(), *_count_and_overflow(sites, capacity)


def sparse_cells(a: Arguments) -> tuple[Tensor, ...]:
    sites, count, _ = sparse_sites(Arguments(**vars(a) | {"capacity": OPEN, "rule": "spconv", "like": None}))
    sites, sizes = _real(sites, count).long(), (a.batch_size, *a.spatial_shape)
    sites = sites[(sites[:, 0] >= 0) & (sites[:, 0] < a.batch_size)]
    cells, order = (
        (sites * sites.new_tensor([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])).sum(1).sort()
    )
    words = cells.new_zeros(cell_words(a.batch_size, a.spatial_shape))
    bits = words.index_add(0, cells // 32, 1 << cells % 32)
    firsts = torch.where(bits != 0, _first_rows(cells // 32, len(words)), 0)
    capacity = a.capacity or len(a.coordinates)
    return (
        _fitted(sites[order], capacity).int(),
        torch.stack([bits, firsts], 1).int(),
        *_count_and_overflow(sites, capacity),
    )


def _masks(entries: Tensor, shared: int = 32) -> Tensor:
    """For each column of a map, the taps that any of the columns that share its mask has."""
    taps, rows = entries.shape
    has = torch.nn.functional.pad(entries >= 0, (0, -rows % shared)).unflatten(1, (-1, shared)).any(2)
    return (has.long() << torch.arange(taps, device=has.device)[:, None]).sum(0).repeat_interleave(shared)[:rows]


def _as_lines(entries: Tensor) -> Tensor:
    lines = entries.unflatten(0, (-1, LINE_TAPS))
    bits = ((lines >= 0) << torch.arange(LINE_TAPS, device=lines.device)[:, None]).sum(1)
    firsts = lines.where(lines >= 0, 2**31).amin(1)
    return torch.cat([torch.where(bits != 0, firsts << LINE_TAPS | bits, 0), _masks(entries)[None]])


def _from_lines(lines: Tensor) -> Tensor:
    words = lines[:-1, None].long() % 2**32
    has = words >> torch.arange(LINE_TAPS, device=words.device)[:, None] & 1
    return torch.where(has != 0, (words >> LINE_TAPS) + has.cumsum(1) - 1, -1).flatten(0, 1)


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
    return (_as_lines(result) if a.lines else result).int()


def sparse_order(a: Arguments) -> Tensor:
    """By which planes and edges of a cubic window hold a neighbour, or else by folded taps."""
    entries = _real(a.map.T, a.count)
    has, (rows, taps) = entries >= 0, entries.shape
    tap, place = (torch.arange(count, device=has.device) for count in (taps, rows))
    sides, chunk, shared = ((0, 2), 2**18, 32) if a.sorts_all else ((0, 1, 2), 2**12, 128)
    bits = [tap // step % 3 == side for step in (9, 3, 1) for side in sides]
    bits += [tap == edge for edge in (1, 3, 5, 7, 9, 11, 15, 17, 19, 21) if a.sorts_all]
    if taps != 27:
        bits = [tap % len(bits) == i for i in reversed(range(len(bits))) if taps > 2 or not a.sorts_all]
    key = sum(((has & bit).any(1).long() << i for i, bit in enumerate(reversed(bits))), place // chunk << len(bits))
    order = key.argsort(stable=True)
    columns = entries[order].T.clamp(min=-1) if a.sorts_all else entries[order].T
    result = torch.cat([columns, order[None], _masks(columns, shared)[None]]).int()
    return torch.nn.functional.pad(result, (0, a.map.shape[1] - rows))


def _neighbours(a: Arguments, absent: float) -> tuple[Tensor, Tensor, Tensor]:
    """The features with one more row for absent neighbours, the map into those, and which entries are real."""
    exists = (a.map >= 0) & (a.map < a.features.shape[0]) & _is_real(a.map.shape[1], a.count, a.map.device)
    return (
        torch.nn.functional.pad(a.features, (0, 0, 0, 1), value=absent),
        torch.where(exists, a.map, a.features.shape[0]).long(),
        exists,
    )


def joined_rows(a: Arguments) -> Tensor:
    return a.features if a.joined is None else torch.cat([a.features, a.joined], 1)


def activate_rows(a: Arguments) -> Tensor:
    is_real = _is_real(a.features.shape[0], a.count, a.features.device)[:, None]
    x = torch.where(is_real, joined_rows(a), 0)
    if a.function == "layer_norm":
        x = torch.nn.functional.layer_norm(x, x.shape[1:], eps=a.parameter)
    elif a.function != "none":
        x = getattr(torch.nn.functional, a.function)(x, *[a.parameter] * (a.function == "elu"))
    return torch.where(is_real, epilogue(a, x), 0)


def sparse_conv(a: Arguments) -> Tensor:
    if a.map is None:
        entries = torch.arange(a.features.shape[0], device=a.features.device)[None]
    else:
        entries = _from_lines(a.map) if a.lines else a.map
    features, rows, _ = _neighbours(Arguments(features=joined_rows(a), map=entries, count=a.count), 0)
    # Most rows are padding, and are left out. The gradient is traced, so there no shape may depend on the count.
    taken = rows if torch.is_grad_enabled() else _real(rows.T, a.count).T
    sums = sum((features[taken[tap]] @ a.weight[:, tap].T for tap in range(rows.shape[0])), features.new_zeros(()))
    sums = torch.nn.functional.pad(sums, (0, 0, 0, rows.shape[1] - taken.shape[1]))
    return torch.where(_is_real(rows.shape[1], a.count, rows.device)[:, None], epilogue(a, sums), 0)


def sparse_pool(a: Arguments) -> Tensor:
    features, rows, exists = _neighbours(a, -math.inf if a.reduction == "max" else 0)
    if a.reduction != "max":
        return features[rows].sum(0) / (exists.sum(0).clamp(min=1)[:, None] if a.reduction == "mean" else 1)
    return torch.where(exists.any(0)[:, None], features[rows].max(0).values, 0)


def to_dense(a: Arguments) -> Tensor:
    """Sites outside are left out. Of several rows at one site, the first is taken."""
    sizes, rows = (a.batch_size, *a.spatial_shape), a.features.shape[0]
    cell, inside = torch.zeros_like(a.coordinates[:, 0]).long(), _is_real(rows, a.count, a.features.device)
    for column, size in zip(a.coordinates.unbind(1), sizes, strict=True):
        cell, inside = cell * size + column, inside & (column >= 0) & (column < size)
    owners = _first_rows(torch.where(inside, cell, math.prod(sizes)), math.prod(sizes) + 1)[:-1]
    dense = torch.nn.functional.pad(a.features, (0, 0, 0, 1))[owners].unflatten(0, sizes).movedim(-1, 1)
    return dense.permute(a.permutation).flatten(1, 2) if a.permutation else dense


def select_rows(a: Arguments) -> tuple[Tensor, ...]:
    rows = _real(a.mask, a.count).nonzero()[:, 0]
    return _fitted(rows, len(a.mask)).int(), _count_and_overflow(rows, len(a.mask))[0]


def unique_rows(a: Arguments) -> tuple[Tensor, ...]:
    labels = _labels(_real(a.keys, a.count))
    sizes = labels.bincount()
    lists = _first_rows(labels, len(sizes)), labels, sizes
    return *(_fitted(each, len(a.keys)).int() for each in lists), _count_and_overflow(sizes, len(a.keys))[0]


def scatter_rows(a: Arguments) -> Tensor:
    rows, sources = a.base.shape[0], torch.arange(a.index.shape[0], device=a.index.device)
    exists = (a.index >= 0) & (a.index < rows) & _is_real(a.index.shape[0], a.count, a.index.device)
    index = torch.where(exists, a.index, rows).long()  # One more row takes what is skipped.
    if a.reduction == "last":
        last = index.new_full((rows + 1,), -1).scatter_reduce(0, index, sources, "amax")
        index = torch.where(last[index] == sources, index, rows)
    result = _fitted(a.base.double(), rows + 1).scatter_reduce(
        0,
        index[:, None].expand_as(a.features),
        torch.where(exists[:, None], a.features, 0).double(),
        {"max": "amax", "min": "amin", "last": "sum"}.get(a.reduction, a.reduction),
        include_self=bool(a.include_base) and a.reduction != "last",
    )
    return torch.where(_is_real(rows, a.base_count, index.device)[:, None], result[:-1].to(a.base.dtype), 0)
