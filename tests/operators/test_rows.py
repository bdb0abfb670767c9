"""The operators that select, group and scatter rows, and those that make voxels and new sites."""

import math
import os

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.kernels import DTYPES, assert_close, check, every_arithmetic, launched_as
from tests.support.outside import cloud, filled
from trtconv_torch import SparseTensor, ops

# Capacities and counts. Beyond 20,480 rows a list takes a second kernel.
every_count = pytest.mark.parametrize(
    ("capacity", "count"), [(1, 0), (1, 1), (9, 0), (9, 1), (700, 333), (50_000, 41_000)]
)


def number(value):
    return torch.tensor([value], dtype=torch.int32)


def poisoned(rows, count):
    rows = rows.clone()
    rows[count:] = math.nan if rows.is_floating_point() else torch.randint(-2, 3, rows[count:].shape)
    return rows


def run(operator, device, *inputs, **attributes):
    """On a GPU between guard bands, and a second time for the same bits."""
    inputs = [each if each is None else each.to(device) for each in inputs]
    with launched_as():
        first, second = (operator(*inputs, **attributes) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    return first.cpu() if torch.is_tensor(first) else [each.cpu() for each in first]


@every_count
def test_select_rows_lists_what_numpy_finds(capacity, count, device):
    mask = poisoned(torch.randint(-1, 2, (capacity,), dtype=torch.int32), count)
    mask[0] = 7
    rows, kept = run(torch.ops.trtconv.select_rows, device, mask, number(count))
    want = np.flatnonzero(mask[:count]).tolist()
    assert (rows.tolist(), kept.item()) == (want + [0] * (capacity - len(want)), len(want))


@every_count
@pytest.mark.parametrize("width", [1, 4])
def test_unique_rows_groups_as_numpy_does(capacity, count, width, device):
    values = torch.tensor([-(2**31), -70_000, -1, 0, 1, 2, 256, 2**31 - 1], dtype=torch.int32)
    keys = poisoned(values[torch.randint(8, (capacity, width))], count)
    *lists, groups = run(torch.ops.trtconv.unique_rows, device, keys, number(count))
    _, *want = np.unique(keys[:count], True, True, True, axis=0)
    assert groups.item() == len(want[0])
    for got, wanted in zip(lists, want, strict=True):
        assert got.tolist() == wanted.ravel().tolist() + [0] * (capacity - wanted.size)


@every_count
@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "last"])
@pytest.mark.parametrize(("rows", "channels", "include_base"), [(2, 13, 0), (300, 8, 1)])
def test_scatter_rows_reduces_as_numpy_does(capacity, count, reduction, rows, channels, include_base, device):
    base, features = torch.randn(rows, channels), poisoned(torch.randn(capacity, channels), count)
    index = torch.randint(-1, rows + 1, (capacity,), dtype=torch.int32)
    index[0] = 0
    arguments = {"reduction": reduction, "include_base": include_base}
    got = run(torch.ops.trtconv.scatter_rows, device, base, features, index, number(count), **arguments)
    want = base.double().numpy()
    for row in range(rows):
        group = features[:count].numpy()[index[:count].numpy() == row].astype(np.float64)
        if len(group):
            group = np.concatenate([want[row : row + include_base], group])
            want[row] = group[-1] if reduction == "last" else getattr(np, reduction)(group, 0)
    assert_close(got, want, 1e-7)


def voxels_by_loop(points, lengths, max_points, keep):
    """The points by voxel, in the order of the rows, and each point's voxel."""
    found, owners = {}, {}
    for frame, length in enumerate(lengths):
        own = {}
        for place, cell in enumerate(((points[frame, :length, :3] + 2) / 0.25).floor().tolist()):
            if all(0 <= at < size for at, size in zip(cell, (16, 20, 12), strict=True)):
                site = owners[frame, place] = (frame, *map(int, cell[::-1]))
                if site in own or not keep or len(own) < keep:
                    own.setdefault(site, []).append(place)
        found |= own if keep else dict(sorted(own.items()))
    return {site: points[site[0], places[:max_points]] for site, places in found.items()}, owners


@pytest.mark.parametrize("lengths", [[0, 0], [0, 1], [12_000, 700]])
@pytest.mark.parametrize(("max_points", "keep"), [(1, 0), (3, 0), (3, 150), (40, 5000)])
def test_hard_voxelize_matches_a_loop(lengths, max_points, keep, device):
    points = torch.randn(2, 12_000, 5)
    points[0, :3, 0], points[1, 0] = torch.tensor([math.nan, math.inf, -1e30]), 0.1
    grid = (0.25,) * 3, (-2, -2, -2, 2, 3, 1), torch.tensor(lengths, device=device)
    with launched_as():
        found = ops.hard_voxelize(points.to(device), *grid, max_points=max_points, keep_voxels=keep)
    want, owners = voxels_by_loop(points, lengths, max_points, keep)
    assert list(map(tuple, found.indices.tolist())) == list(want)
    assert found.num_points.tolist() == list(map(len, want.values()))
    assert found.points.tolist() == [own.tolist() + [[0] * 5] * (max_points - len(own)) for own in want.values()]
    rows = {site: row for row, site in enumerate(want)}
    assert found.voxel_of_point.tolist() == [
        [rows.get(owners.get((frame, place)), -1) for place in range(12_000)] for frame in range(2)
    ]
    means = ops.voxelize(points.to(device), *grid, max_points=max_points, keep_voxels=keep)
    assert torch.equal(means.indices, found.indices)
    torch.testing.assert_close(means.features, found.points.sum(1) / found.num_points[:, None])


def test_hard_voxelize_drops_the_voxels_that_spconv_drops():
    utils = pytest.importorskip("spconv.pytorch.utils")
    points, grid = torch.randn(3000, 4), ([0.25, 0.5, 0.4], [-2, -2, -2, 2, 3, 2])
    voxels, indices, sizes, owners = utils.PointToVoxel(*grid, 4, 200, 3).generate_voxel_with_id(points)
    found = ops.hard_voxelize(points, *grid, max_points=3, keep_voxels=200)
    for got, want in zip(found, (voxels, functional.pad(indices, (1, 0)), sizes, owners), strict=False):
        assert got.tolist() == want.tolist()


def test_voxels_beyond_the_capacity_are_an_overflow(device):
    points = torch.arange(9.0).expand(1, 3, 9).mT + 0.5
    grid = {"spatial_shape": [9] * 3, "corner": [0.0] * 3, "voxel_size": [1.0] * 3}
    *_, owners, count, overflow = run(torch.ops.trtconv.hard_voxelize, device, points, **grid, capacity=4)
    assert (owners.tolist(), count.item(), overflow.item()) == ([[0, 1, 2, 3] + [-1] * 5], 4, 9)


@every_arithmetic
@pytest.mark.parametrize("sizes", [[0, 1], [120, 9]])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [((2, 2, 2), 2, 0), ((3, 1, 4), (2, 1, 3), (1, 0, 1)), ((3, 2), (1, 2), (1, 0))]
)
def test_a_transposed_layer_matches_a_dense_one(sizes, kernel, stride, padding, arithmetic):
    shape, dtype = (6, 7, 8)[: len(kernel)], DTYPES[arithmetic]
    (features, indices), weight = cloud(sizes, shape, 16, dtype), (torch.randn(8, *kernel, 16) / 4).to(dtype)
    dense = functional.conv_transpose3d if len(kernel) == 3 else functional.conv_transpose2d
    want = dense(filled(features, indices, shape, 2), weight.double().movedim(-1, 0), None, stride, padding)

    def ours(features, indices, weight):
        x = ops.sparse_conv_transpose(SparseTensor(features, indices, shape, 2), weight, None, stride, padding)
        assert len(x.indices) == want.any(1).sum()
        return x.dense()

    check(ours, {"features": features, "indices": indices, "weight": weight}, want, arithmetic)


@every_arithmetic
@pytest.mark.parametrize("sizes", [[0, 1], [200, 3]])
def test_average_pooling_counts_only_the_inputs_that_exist(sizes, arithmetic):
    features, indices = cloud(sizes, (8, 9, 10), 12, DTYPES[arithmetic])
    sums, held = (
        functional.avg_pool3d(filled(rows, indices, (8, 9, 10), 2), 3, 2, 1, divisor_override=1)
        for rows in (features, torch.ones_like(features))
    )
    ours = lambda **x: ops.sparse_avg_pool(SparseTensor(**x, spatial_shape=(8, 9, 10), batch_size=2), 3, 2, 1).dense()
    check(ours, {"features": features, "indices": indices}, sums / held.clamp(min=1), arithmetic)


@every_arithmetic
def test_adding_and_global_pooling_match_dense_tensors(arithmetic):
    shape = (9, 10, 11)
    (a, at), (b, bt) = (cloud(sizes, shape, 12, DTYPES[arithmetic]) for sizes in ([600, 0, 1], [500, 0, 30]))
    arguments = {"a": a, "at": at, "b": b, "bt": bt}
    added = lambda a, at, b, bt: ops.sparse_add(SparseTensor(a, at, shape, 3), SparseTensor(b, bt, shape, 3)).dense()
    check(added, arguments, filled(a, at, shape, 3) + filled(b, bt, shape, 3), arithmetic)
    pooled = lambda a, at, **_: ops.sparse_global_pool(SparseTensor(a, at, shape, 3))
    check(pooled, arguments, filled(a, at, shape, 3).sum((2, 3, 4)) / torch.tensor([[600], [1], [1]]), arithmetic)


def test_no_rows_at_all(device):
    x = SparseTensor.from_dense(torch.zeros(2, 4, 5, 6, 8, device=device))
    weight = torch.ones(8, 2, 2, 2, 8, device=device)
    for y in (x, ops.sparse_add(x, x), x.select(x.features[:, 0] > 0), ops.sparse_avg_pool(x, 2)):
        assert (y.features.shape, y.indices.shape) == ((0, 8), (0, 4))
    assert ops.sparse_conv_transpose(x, weight, stride=2).features.shape == (0, 8)
    assert ops.sparse_global_pool(x, "max").tolist() == [[0] * 8] * 2
    assert ops.hard_voxelize(x.features, (1, 1, 1), (0, 0, 0, 6, 6, 6), max_points=2).points.shape == (0, 2, 8)


@pytest.mark.gpu
@pytest.mark.skipif("PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, reason="a capture needs the caching allocator")
def test_one_captured_graph_serves_any_number_of_points():
    def merged(points, length):
        fine = ops.voxelize(points, (1, 1, 1), (0, 0, 0, 8, 8, 8), length, keep_voxels=300)
        both = ops.sparse_add(fine, fine.select(fine.features[:, 3] > 4))
        return ops.sparse_avg_pool(both, 2).dense(), ops.sparse_global_pool(both, "max")

    points, length = torch.rand(2000, 4, device="cuda") * 8, number(2000).cuda()
    merged(points, length)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = merged(points, length)
    for count in (2000, 0, 1, 7):
        length.fill_(count)
        graph.replay()
        torch.testing.assert_close([each.cpu() for each in outputs], merged(points.cpu(), number(count)))
