"""BEV pooling against a sparse matrix product in SciPy."""

import math

import numpy as np
import pytest
import scipy.sparse
import torch

from tests.support.kernels import DTYPES, check, every_arithmetic, launched_as

pool = torch.ops.trtconv.bev_pool


def integers(low, high, count):
    return torch.randint(low, high, (count,), dtype=torch.int32)


def by_scipy(depth, features, depth_index, feature_index, cells, out_rows, count=None, **_):
    bins, pixels, cells = (index[:count].numpy() for index in (depth_index, feature_index, cells))
    kept = np.all([(x >= 0) & (x < n) for x, n in ((bins, len(depth)), (pixels, len(features)), (cells, out_rows))], 0)
    entries = depth.double().numpy()[bins[kept]], (cells[kept], pixels[kept])
    return torch.from_numpy(scipy.sparse.csr_array(entries, (out_rows, len(features))) @ features.double().numpy())


@every_arithmetic
@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize(("points", "rows", "channels"), [(31, 3, 1), (64, 1, 8), (3001, 90, 13), (40_000, 2000, 80)])
def test_matches_scipy(points, rows, channels, is_sorted, arithmetic):
    """A few cells get most points, and some indices of each kind are out of range."""
    count = points - points // 40 * 3
    cells = (torch.rand(points) ** 4 * (rows + 2)).int() - (torch.rand(points) < 0.05).int()
    if is_sorted:
        cells[:count] = cells[:count].sort().values
    arguments = {
        "depth": torch.rand(500).to(DTYPES[arithmetic]),
        "features": torch.randn(70, channels).to(DTYPES[arithmetic]),
        "depth_index": integers(-3, 503, points),
        "feature_index": integers(-1, 71, points),
        "cells": cells,
        "count": torch.tensor([count], dtype=torch.int32),
        "out_rows": rows,
        "is_sorted": is_sorted,
    }
    check(pool, arguments, by_scipy(**arguments), arithmetic)


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize(("bins", "pixels", "points"), [(0, 5, 70), (5, 0, 70), (5, 5, 0)])
def test_nothing_to_sum_gives_zeros(bins, pixels, points, is_sorted, device):
    index, like = (torch.zeros(size, dtype=torch.int32, device=device) for size in (points, 6))
    depth, features = torch.ones(bins, device=device), torch.ones(pixels, 8, device=device)
    with launched_as():
        assert pool(depth, features, index, index, index, like=like, is_sorted=is_sorted).tolist() == [[0] * 8] * 6


def test_a_nan_reaches_only_the_cells_of_its_points(device):
    depth, features = torch.tensor([math.nan, 2, 0]), torch.tensor([[math.inf], [3.0]])
    points = [(1, 1, 0), (0, 1, -1), (0, 1, 4), (1, 0, 9), (0, 2, 0), (3, 0, 0), (0, 1, 1), (2, 0, 2)]
    tables = torch.tensor(points, dtype=torch.int32).T
    with launched_as():
        got = pool(*(each.to(device) for each in (depth, features, *tables)), out_rows=4)
    torch.testing.assert_close(got.cpu()[:, 0], torch.tensor([6, math.nan, math.nan, 0]), equal_nan=True)


@pytest.mark.gpu
def test_millions_of_points_in_one_cell_keep_the_accuracy():
    index = torch.zeros(3_000_000, dtype=torch.int32, device="cuda")
    got = pool(torch.full((1,), 0.1, device="cuda"), torch.ones(1, 8, device="cuda"), index, index, index, out_rows=1)
    assert got.tolist() == [pytest.approx([300_000] * 8, rel=1e-6)]


@pytest.mark.gpu
def test_cells_that_break_the_promise_of_order_stay_in_bounds():
    tables = (integers(-2, 12, 1000).cuda() for _ in range(3))
    with launched_as():
        got = pool(torch.rand(10).cuda(), torch.rand(10, 12).cuda(), *tables, out_rows=10, is_sorted=1)
    assert got.shape == (10, 12)
