"""The kernels that search for sites, against dictionaries."""

import itertools
import random

import pytest
import torch

import trtconv_torch  # noqa: F401  It registers the operators.

# A slot holds images below 2^14 and coordinates of 16 bits. Clusters lie across those limits, and 2^16 apart.
IMAGES = (0, 0, 0, 1, 2**14 - 1, 2**14, -1)
CORNERS = (0, 0, 0, 0, -3, 2**15 - 3, -(2**15) - 3, 2**16, 2**23)


def random_case(seed):
    pick = random.Random(seed)
    rank = pick.choice([2, 3])
    axes = lambda *choices: [pick.choice(choices) for _ in range(rank)]
    clusters = [(pick.choice(IMAGES), axes(*CORNERS)) for _ in range(12)]
    sites = [
        (image, *(at + pick.randrange(7) for at in corner))
        for image, corner in pick.choices(clusters, k=pick.choice([1, 40, 700, 700]))
    ]
    window = {
        "kernel_shape": [*axes(1, 2, 3)[1:], seed % 7 + 1],
        "strides": axes(1, 1, 2, 3),
        "pads": axes(0, 1, 2) * 2,
        "dilations": axes(1, 1, 1, 2),
    }
    return sites, window


def shifts(window):
    for tap in itertools.product(*map(range, window["kernel_shape"])):
        yield [k * step - pad for k, step, pad in zip(tap, window["dilations"], window["pads"], strict=False)]


def read_by(output, shift, window):
    return output[0], *(at * step + by for at, step, by in zip(output[1:], window["strides"], shift, strict=True))


def reader_of(site, shift, window):
    output = site[0], *((at - by) // step for at, step, by in zip(site[1:], window["strides"], shift, strict=True))
    return output if read_by(output, shift, window) == site else None


def padded(sites, device):
    """With rows past the count, which would be found if they were read."""
    rows = [*sites, *((*site[:-1], site[-1] + 1) for site in sites[:9])]
    return torch.tensor(rows, device=device).int(), torch.tensor([len(sites)], device=device).int()


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("seed", range(14))
def test_a_map_names_the_first_row_at_each_tap(seed, transposed, device):
    fine, window = random_case(seed)
    coarse = [(site[0], *(at // step for at, step in zip(site[1:], window["strides"], strict=True))) for site in fine]
    inputs, outputs, neighbour = (coarse, fine, reader_of) if transposed else (fine, coarse, read_by)
    first = {site: row for row, site in reversed(list(enumerate(inputs)))}
    want = [[first.get(neighbour(output, shift, window), -1) for output in outputs] for shift in shifts(window)]
    (inputs, input_count), (outputs, output_count) = padded(inputs, device), padded(outputs, device)
    got = torch.ops.trtconv.sparse_map(inputs, outputs, input_count, output_count, **window, transposed=transposed)
    assert got[:, : len(fine)].tolist() == want


def check_sites(sites, window, capacity, device):
    readers = dict.fromkeys(reader_of(site, shift, window) for site in sites for shift in shifts(window))
    want = [list(output) for output in readers if output and min(output[1:]) >= 0]
    got, count, overflow = torch.ops.trtconv.sparse_sites(
        *padded(sites, device), **window, spatial_shape=[2**24] * len(window["strides"]), capacity=capacity
    )
    assert got[: int(count)].tolist() == want[:capacity]
    assert int(overflow) == (len(want) if len(want) > capacity else 0)


@pytest.mark.parametrize("capacity", [100, 50_000])
@pytest.mark.parametrize("seed", range(14))
def test_sites_come_in_the_order_in_which_rows_reach_them(seed, capacity, device):
    check_sites(*random_case(seed), capacity, device)


def test_sites_that_share_nothing_fill_the_table(device):
    window = {"kernel_shape": [5, 5, 1], "strides": [1, 1, 1], "pads": [0] * 6, "dilations": [1, 1, 1]}
    check_sites([(row % 2 << 14, 9, 9, 2 * row) for row in range(1000)], window, 25_000, device)


def test_more_proposals_than_one_launch_ranks_or_one_grid_takes(device):
    pick = random.Random(0)
    sites = [(0, *(pick.randrange(30) for _ in range(3))) for _ in range(1600)]
    window = {"kernel_shape": [9, 9, 9], "strides": [1, 1, 1], "pads": [0] * 6, "dilations": [1, 1, 1]}
    check_sites(sites, window, 30_000, device)
