"""Maps and sites with four axes, against Python's dictionaries."""

import itertools

import numpy as np
import pytest
import torch

from tests.operators.test_rows import number
from tests.support.kernels import launched_as

WINDOWS = [
    {"kernel_shape": [3, 3, 3, 3], "strides": [1, 1, 1, 1], "pads": [1, 1, 1, 1] * 2, "dilations": [1, 1, 1, 1]},
    {"kernel_shape": [3, 2, 1, 3], "strides": [2, 2, 1, 3], "pads": [2, 1, 0, 1] * 2, "dilations": [2, 1, 1, 1]},
    {"kernel_shape": [1, 3, 2, 1], "strides": [3, 1, 2, 1], "pads": [0, 2, 0, 0] * 2, "dilations": [1, 2, 1, 1]},
]
every_window = pytest.mark.parametrize("window", WINDOWS)


def sites(rows, corner=0):
    return torch.cat([torch.randint(2, (rows, 1)), torch.randint(5, (rows, 4)) + corner], 1).int()


def reached(site, window, to_taps):
    """For each tap, where it lies or which window has it there. None if none has."""
    stride, pad, dilation = (np.array(window[name][:4]) for name in ("strides", "pads", "dilations"))
    for tap in itertools.product(*map(range, window["kernel_shape"])):
        shift = np.array(tap) * dilation - pad
        at, rest = (np.array(site[1:]) * stride + shift, 0) if to_taps else np.divmod(site[1:] - shift, stride)
        yield None if np.any(rest) else (site[0], *at.tolist())


def run(operator, device, *inputs, **attributes):
    with launched_as():
        return operator(*(each.to(device) for each in inputs), **attributes)


@every_window
@pytest.mark.parametrize(("transposed", "corner", "count"), [(0, -2, 250), (1, -2, 250), (0, 2**29, 300), (0, 0, 0)])
def test_a_map_has_the_first_row_at_each_tap(window, transposed, corner, count, device):
    inputs, outputs = sites(300, corner), sites(40, corner)
    counts = number(count), number(33)
    found = run(torch.ops.trtconv.sparse_map, device, inputs, outputs, *counts, **window, transposed=transposed)
    rows = {tuple(site): row for row, site in reversed(list(enumerate(inputs[:count].tolist())))}
    want = [[rows.get(at, -1) for at in reached(site, window, not transposed)] for site in outputs[:33].tolist()]
    assert found.T[:33].tolist() == want


@every_window
@pytest.mark.parametrize(("rule", "transposed"), [*itertools.product(("spconv", "minkowski"), (0, 1))])
def test_sites_are_in_the_order_in_which_rows_reach_them(window, rule, transposed, device):
    inputs, grid, steps = sites(50, -2 * (rule == "minkowski")), [3, 4, 2, 4], window["strides"]
    if rule == "minkowski" and not transposed:
        window = {"kernel_shape": [1] * 4, "strides": steps}
        want = [(site[0], *(np.array(site[1:]) // steps * steps).tolist()) for site in inputs[:41].tolist()]
    else:
        want = [at for site in inputs[:41].tolist() for at in reached(site, window, transposed) if at]
    if rule == "spconv":
        want = [at for at in want if all(0 <= place < size for place, size in zip(at[1:], grid, strict=True))]
    settings = {"spatial_shape": grid, "rule": rule, "transposed": transposed, "capacity": 3000}
    found, count, overflow = run(torch.ops.trtconv.sparse_sites, device, inputs, number(41), **window, **settings)
    assert ([*map(tuple, found[: count.item()].tolist())], overflow.item()) == (list(dict.fromkeys(want)), 0)
