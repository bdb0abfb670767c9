import collections
import itertools
import math
import random

import pytest
import torch
from torch.nn import functional

import trtconv
from tests.support.kernels import DTYPES, assert_close, check, every_arithmetic, exactly, launched_as, on_gpu
from tests.support.outside import cloud, filled
from trtconv_torch import SparseTensor, nn, ops


def random_case(seed, dtype):
    pick = random.Random(seed)
    rank = pick.choice([2, 3, 3])
    axes = lambda *choices: tuple(pick.choice(choices) for _ in range(rank))
    shape, channels = axes(9, 12, 17), pick.choice([4, 5, 16, 32, 64, 136])
    features, indices = cloud([pick.choice([1, 30, 400]) for _ in range(3)], shape, channels, dtype)
    weight = torch.randn(pick.choice([3, 16, 64, 128, 200]), *axes(1, 3, 3), channels) / channels**0.5
    window = {"stride": axes(1, 2, 2, 3), "padding": axes(0, 1), "dilation": axes(1, 1, 2)}
    return (
        {
            "features": features,
            "indices": indices,
            "weight": weight.to(dtype),
            "bias": torch.randn(len(weight)).to(dtype),
        },
        shape,
        window,
    )


def dense_convolution(a, shape, **window):
    """The result on the filled grid, and how many inputs each window holds."""
    convolve, weight = functional.conv3d if len(shape) == 3 else functional.conv2d, a["weight"].double().movedim(-1, 1)
    occupied = filled(torch.ones(len(a["indices"]), 1), a["indices"], shape, 3)
    sums = convolve(filled(a["features"], a["indices"], shape, 3), weight, a["bias"].double(), **window)
    return sums, occupied, convolve(occupied, torch.ones_like(weight[:1, :1]), **window)


@every_arithmetic
@pytest.mark.parametrize("seed", range(8))
def test_submanifold_matches_a_dense_convolution(seed, arithmetic):
    a, shape, window = random_case(seed, DTYPES[arithmetic])
    padding = [size // 2 * step for size, step in zip(a["weight"].shape[1:-1], window["dilation"], strict=True)]
    sums, occupied, _ = dense_convolution(a, shape, padding=padding, dilation=window["dilation"])
    ours = lambda features, indices, **a: ops.submanifold_conv(
        SparseTensor(features, indices, shape, 3), **a, dilation=window["dilation"]
    ).dense()
    check(ours, a, sums * occupied, arithmetic)


@every_arithmetic
@pytest.mark.parametrize("seed", range(8))
def test_strided_matches_a_dense_convolution(seed, arithmetic):
    a, shape, window = random_case(seed, DTYPES[arithmetic])
    sums, _, held = dense_convolution(a, shape, **window)

    def ours(features, indices, **a):
        result = ops.sparse_conv(SparseTensor(features, indices, shape, 3), **a, **window)
        assert len(result.indices) == (held > 0.5).sum()
        return result.dense()

    check(ours, a, sums * (held > 0.5), arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "columns", "taps", "arithmetic"),
    [
        (64, 40, 27, "fp16"),
        (128, 256, 27, "bf16"),
        (32, 32, 8, "fp32"),
        (64, 72, 32, "tf32"),
        (24, 50, 27, "fp16"),
        (48, 96, 27, "fp16"),
        (72, 192, 31, "bf16"),
    ],
)
def test_rows_that_lack_most_taps_keep_their_places(channels, columns, taps, arithmetic):
    """There are enough of them to be sorted, and the last rows before the count have no neighbour."""
    rows = 300 * torch.cuda.get_device_properties(0).multi_processor_count + 4200
    kinds = torch.rand(taps, 7) < torch.linspace(0, 0.8, 7)
    neighbours = torch.where(kinds[:, torch.randint(7, (rows,))], torch.randint(500, (taps, rows)), -1).int()
    neighbours[:, -300:-100] = -1
    features, weight, residual = (
        torch.randn(500, channels),
        torch.randn(columns, taps, channels),
        torch.randn(rows, columns),
    )
    a = dict(features=features, weight=weight / channels**0.5, residual=residual)
    a = {name: x.to(DTYPES[arithmetic]) for name, x in a.items()}
    a |= dict(map=neighbours, count=torch.tensor([rows - 100], dtype=torch.int32))
    ours = lambda **a: torch.ops.trtconv.sparse_conv(**a)[:-100]
    want = exactly(ours, a)
    check(ours, a, want, arithmetic)
    if taps < 32:
        order = torch.ops.trtconv.sparse_order(a["map"].cuda(), a["count"].cuda())
        assert torch.equal(order[:, :-100].cpu(), torch.ops.trtconv.sparse_order(a["map"], a["count"])[:, :-100])
        check(ours, a | {"order": order}, want, arithmetic)
        for wild in (torch.randint_like(order, -(2**31), 2**31 - 1), torch.zeros_like(order)):
            with launched_as():
                ours(**on_gpu(a), order=wild)
    del a["count"]  # Without one, a wide layer sorts by itself.
    check(ours, a, want, arithmetic)


@pytest.mark.parametrize(("taps", "count"), [(27, 9000), (8, 130), (31, 1), (27, 0), (2, 3000), (12, 2049)])
@pytest.mark.parametrize("sorts_all", [0, 1])
def test_an_order_holds_each_row_once_and_the_taps_of_its_group(taps, count, sorts_all, device):
    neighbours = torch.where(torch.rand(taps, 9100) < 0.02, torch.randint(50, (taps, 9100)), -1).int().to(device)
    order, want = (
        torch.ops.trtconv.sparse_order(x, x.new_tensor([count]), sorts_all)[:, :count].cpu()
        for x in (neighbours, neighbours.cpu())
    )
    assert torch.equal(order, want)
    assert sorted(order[-2].tolist()) == list(range(count))
    assert torch.equal(order[:-2], neighbours.cpu()[:, order[-2].long()])
    for tile in order.split(32 if sorts_all else 128, 1) if count else ():
        assert set(tile[-1].tolist()) == {sum(1 << tap for tap in range(taps) if (tile[tap] >= 0).any())}


@every_arithmetic
@pytest.mark.parametrize(("channels", "columns"), [(5, 16), (64, 64)])
def test_more_rows_than_the_gpu_takes_at_once(channels, columns, arithmetic):
    shape, dtype = (20, 70, 70), DTYPES[arithmetic]
    features, indices = cloud([5 if arithmetic == "reference" else 40_000] * 2, shape, channels, dtype)
    weight, bias = (torch.randn(columns, 3, 3, 3, channels) / channels**0.5).to(dtype), torch.randn(columns).to(dtype)
    a = {"features": features, "indices": indices, "weight": weight, "bias": bias}
    ours = lambda features, indices, **a: ops.submanifold_conv(SparseTensor(features, indices, shape, 2), **a).features
    check(ours, a, exactly(ours, a), arithmetic)


@every_arithmetic
def test_inverse_matches_a_dense_transposed_convolution(arithmetic):
    features, indices = cloud([300, 20], (9, 11, 13), 16, DTYPES[arithmetic])
    weight = (torch.randn(24, 3, 3, 3, 16) / 4).to(features.dtype)
    coarse = lambda features, indices: ops.sparse_max_pool(SparseTensor(features, indices, (9, 11, 13), 2), 3, 2, 1)
    want = functional.conv_transpose3d(
        coarse(features.double(), indices).dense(), weight.double().movedim(-1, 0), stride=2, padding=1
    )
    ours = lambda weight, **x: ops.sparse_inverse_conv(coarse(**x), weight).features
    check(
        ours,
        {"features": features, "indices": indices, "weight": weight},
        want.movedim(1, -1)[tuple(indices.long().T)],
        arithmetic,
    )


@every_arithmetic
def test_max_pool_keeps_negative_maxima(arithmetic):
    features, indices = cloud([200, 3], (8, 9, 10), 12, DTYPES[arithmetic])
    want = functional.max_pool3d(
        filled(features, indices, (8, 9, 10), 2).masked_fill(
            filled(features * 0 + 1, indices, (8, 9, 10), 2) == 0, -math.inf
        ),
        3,
        2,
        1,
    )
    ours = lambda **x: ops.sparse_max_pool(SparseTensor(**x, spatial_shape=(8, 9, 10), batch_size=2), 3, 2, 1).dense()
    check(ours, {"features": features, "indices": indices}, want.nan_to_num(neginf=0), arithmetic)


def test_minkowski_layers_follow_their_rules(device):
    features, indices = cloud([60, 9], (7, 6, 8), 4, torch.float32)
    indices[:, 1:] -= 3
    layers = [
        nn.MinkowskiConvolution(4, 4, 2, 2, bias=True),
        nn.MinkowskiConvolution(4, 4, (3, 2, 1), dilation=2),
        nn.MinkowskiConvolution(4, 4, 3, 2),
        nn.MinkowskiConvolutionTranspose(4, 4, 2, 2),
    ]
    x, history = SparseTensor(features.to(device), indices.to(device), batch_size=2), []
    unit, want = 1, dict(zip(map(tuple, indices.tolist()), features.double(), strict=True))
    for layer in layers:
        back = isinstance(layer, nn.MinkowskiConvolutionTranspose)
        unit, sites = history[-1] if back else (unit, None)
        history.append((unit, list(want)))
        step = unit * (1 if back else layer.stride[0])
        result = {
            site: torch.zeros(4).double()
            for site in sites or {(s[0], *(c // step * step for c in s[1:])) for s in want}
        }
        for site, (number, tap) in itertools.product(
            result, enumerate(itertools.product(*map(range, layer.kernel_size[::-1])))
        ):
            shift = [
                (k - size // 2 * (size % 2)) * layer.dilation * unit * (-1 if back else 1)
                for k, size in zip(tap[::-1], layer.kernel_size, strict=True)
            ]
            if (source := (site[0], *(c + s for c, s in zip(site[1:], shift, strict=True)))) in want:
                result[site] += want[source] @ layer.kernel[number].detach().double()
        unit, want = (
            step,
            {site: sums + (0 if layer.bias is None else layer.bias[0].detach()) for site, sums in result.items()},
        )
        x = layer.to(device)(x)
        assert len(x.indices) == len(want)
        assert_close(x.features, torch.stack([want[tuple(site)] for site in x.indices.tolist()]), 1e-5)


def test_layers_load_spconvs_checkpoints_and_match_it():
    spconv = pytest.importorskip("spconv.pytorch")
    torch.set_num_threads(1)  # On more, spconv gets a few rows wrong at random.

    def network(library):
        return library.SparseSequential(
            library.SubMConv3d(5, 8, 3, indice_key="a"), torch.nn.BatchNorm1d(8), torch.nn.ReLU(),
            library.SparseConv3d(8, 12, (3, 2, 3), 2, (1, 0, 1), indice_key="down"), library.SubMConv3d(12, 6, 1),
            library.SparseInverseConv3d(6, 4, (3, 2, 3), "down"), library.SubMConv3d(4, 4, 3, indice_key="a"),
        )  # fmt: skip

    theirs, ours = network(spconv), network(nn)
    ours.load_state_dict(theirs.state_dict())
    arguments = (*cloud([300, 40], (11, 12, 13), 5, torch.float32), [11, 12, 13], 2)
    assert_close(ours(SparseTensor(*arguments)).dense(), theirs(spconv.SparseConvTensor(*arguments)).dense(), 1e-5)


def test_one_key_for_two_kernels_names_both_layers():
    model = nn.SparseSequential(nn.SubMConv3d(4, 4, 3, indice_key="k"), nn.SubMConv3d(4, 4, 5, indice_key="k"))
    with pytest.raises(
        trtconv.Error, match=r"'SubMConv3d\[3, 3, 3\]' and 'SubMConv3d\[5, 5, 5\]' share the indice_key 'k'"
    ):
        model(SparseTensor(*cloud([9], (5, 5, 5), 4, torch.float32), (5, 5, 5)))


@pytest.mark.parametrize("points", [0, 1])
def test_clouds_of_no_point_and_of_one(points, device):
    x = ops.voxelize(torch.full((points, 4), 2.5, device=device), (1, 1, 1), (0, 0, 0, 6, 6, 6))
    weight = torch.ones(8, 3, 3, 3, 4, device=device)
    y = ops.sparse_conv(x, weight, stride=2, padding=1)
    assert y.features.tolist() == [[10.0] * 8] * points
    assert y.dense().shape == (1, 8, 3, 3, 3)
    assert y.dense().sum() == 80 * points
    assert ops.submanifold_conv(x, weight).features.shape == (points, 8)


@pytest.mark.gpu
def test_duplicate_and_wild_coordinates_give_the_references_result():
    features, indices = cloud([5000], (9, 40, 40), 8, torch.float32)
    indices[:500] = indices[500:1000]
    indices[1000:1200] = torch.randint(-(2**31) + 9, 2**31 - 9, (200, 4))
    weight = torch.randn(8, 3, 3, 3, 8)
    results = []
    for device in ("cpu", "cuda"):
        x = ops.submanifold_conv(SparseTensor(features.to(device), indices.to(device), (9, 40, 40)), weight.to(device))
        y = ops.sparse_conv(x, weight.to(device), stride=2, padding=1)
        results.append([x.features, x.dense(), y.indices, y.features])
    for want, got in zip(*results, strict=True):
        assert_close(got, want, 1e-5 if got.is_floating_point() else 0)


@pytest.mark.parametrize("max_points", [0, 2])
def test_voxelize_takes_the_mean_of_each_cell(max_points, device):
    points, lengths = 2 * torch.randn(2, 12000, 5), torch.tensor([12000, 700])
    points[0, :3, 0] = torch.tensor([math.nan, math.inf, -1e30])
    cells = collections.defaultdict(list)
    for image in range(2):
        for point, cell in zip(
            points[image, : lengths[image]], ((points[image, :, :3] + 2) / 0.25).floor().tolist(), strict=False
        ):
            if all(0 <= at < size for at, size in zip(cell, (16, 20, 12), strict=True)):
                cells[(image, *map(int, cell[::-1]))].append(point)
    x = ops.voxelize(points.to(device), (0.25,) * 3, (-2, -2, -2, 2, 3, 1), lengths.to(device), max_points=max_points)
    assert x.spatial_shape == [12, 20, 16]
    assert list(map(tuple, x.indices.tolist())) == sorted(cells)
    assert_close(
        x.features,
        torch.stack([torch.stack(cells[cell][: max_points or None]).mean(0) for cell in sorted(cells)]),
        1e-6,
    )
