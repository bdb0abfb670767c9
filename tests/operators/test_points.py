import math

import pytest
import torch

from tests.support.kernels import DTYPES, assert_close, check, every_arithmetic, exactly, launched_as
from tests.support.outside import flex_by_loop
from trtconv.operators.points import KNN
from trtconv_torch import compat, ops
from trtconv_torch.calls import Call


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("channels", "dtype"), [(64, torch.float16), (5, torch.float32)])
def test_direct_max_pool_matches_scatter_reduce(channels, dtype, is_sorted, index_type, device):
    features = torch.randn(900, channels).round(decimals=1).to(device, dtype)  # Rounded, so that there are ties.
    in_map, out_map = (torch.randint(rows, (2000,), dtype=index_type, device=device) for rows in (900, 700))
    out_map = out_map.sort().values if is_sorted else out_map
    before = in_map.clone(), out_map.clone()
    output, argmax = ops.direct_max_pool(in_map, out_map, features, 700, is_sorted)
    targets = out_map.long()[:, None].expand(-1, channels)
    assert torch.equal(
        output,
        features.new_zeros(700, channels).scatter_reduce(0, targets, features[in_map], "amax", include_self=False),
    )
    assert argmax.dtype == index_type
    assert all(map(torch.equal, before, (in_map, out_map)))
    for row in range(0, 700, 37):
        sources = in_map[out_map == row].cpu()
        want = (
            sources[features.cpu()[sources].float().argmax(0)] * channels + torch.arange(channels)
            if len(sources)
            else torch.full((channels,), -1)
        )
        assert argmax[row].tolist() == want.tolist()


def test_direct_max_pool_edges(device):
    features = torch.tensor([[-3, 1], [-2, math.nan], [-math.inf, 5], [9, math.nan]], device=device)
    in_map, out_map = torch.tensor([[0, 1, 2, 7, -1, 3, 3, 1, 2**40], [0, 0, 1, 2, 2, 9, 3, 3, 2]], device=device)
    output, argmax = ops.direct_max_pool(in_map, out_map, features, 4)
    assert output.nan_to_num(77, neginf=-77).tolist() == [[-2, 77], [-77, 5], [0, 0], [9, 77]]
    assert argmax.tolist() == [[2, 3], [4, 5], [-1, -1], [6, 7]]
    assert ops.direct_max_pool(in_map[:0], out_map[:0], features[:0], 2)[1].tolist() == [[-1, -1]] * 2
    assert ops.direct_max_pool(in_map, out_map, features, 0)[0].shape == (0, 2)
    assert ops.direct_max_pool(in_map, out_map.flip(0), features, 4, is_sorted=True)[0].shape == (
        4,
        2,
    )  # A broken promise.


def test_direct_max_pool_backward(device):
    features = torch.randn(30, 4, device=device, requires_grad=True)
    in_map, out_map, gradient = (
        torch.randint(30, (90,), device=device),
        torch.randint(40, (90,), device=device),
        torch.randn(40, 4, device=device),
    )
    output, argmax = ops.direct_max_pool(in_map, out_map, features, 40)
    (want,) = torch.autograd.grad(output, features, gradient)
    assert_close(torch.ops.trtconv.direct_max_pool_backward(gradient, argmax, 30), want, 1e-6)
    pooled = compat.MinkowskiDirectMaxPoolingFunction.apply(in_map, out_map, features, 40, False)
    assert_close(torch.autograd.grad(pooled, features, gradient)[0], want, 1e-6)


@every_arithmetic
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("channels", "columns", "axes", "k", "size"),
    [
        (64, 64, 3, 8, 150),
        (128, 136, 5, 11, 70),
        (64, 8, 1, 3, 40),
        (3, 20, 3, 11, 67),
        (40, 130, 2, 3, 70),
        (8, 8, 3, 2, 1),
        (40, 50, 2, 19, 300),
    ],
)
def test_flex_conv_matches_the_formula(channels, columns, axes, k, size, transposed, arithmetic):
    a = {
        "features": torch.randn(2, channels, size),
        "theta": torch.randn(axes, channels, columns),
        "beta": torch.randn(channels, columns),
    }
    a = {name: tensor.to(DTYPES[arithmetic]) for name, tensor in a.items()}
    a |= {"neighbours": torch.randint(-1, size + 1, (2, k, size)), "positions": 1000 + torch.randn(2, axes, size)}
    a["neighbours"][:, 0] = torch.arange(size)
    check(
        ops.flex_conv_transpose if transposed else ops.flex_conv,
        a,
        flex_by_loop(**a, transposed=transposed),
        arithmetic,
    )


@every_arithmetic
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("channels", [64, 5])
def test_flex_conv_skips_points_of_padding_whatever_they_hold(channels, transposed, arithmetic):
    a = {
        "features": torch.randn(2, channels, 40),
        "theta": torch.randn(3, channels, 8),
        "beta": torch.randn(channels, 8),
    }
    a = {name: tensor.to(DTYPES[arithmetic]) for name, tensor in a.items()}
    a |= {"neighbours": torch.randint(30, (2, 3, 40)), "positions": torch.randn(2, 3, 40)}
    a["neighbours"][..., 30:], a["features"][..., 30:], a["positions"][..., 30:] = -1, math.nan, math.inf
    want = flex_by_loop(**a, transposed=transposed)
    assert not want[..., 30:].any()
    check(ops.flex_conv_transpose if transposed else ops.flex_conv, a, want, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "columns", "axes", "k", "arithmetic"),
    [(64, 64, 3, 8, "fp16"), (27, 50, 2, 19, "fp16"), (136, 5, 3, 9, "bf16"), (72, 64, 1, 3, "fp16")],
)
def test_flex_conv_on_a_large_cloud(channels, columns, axes, k, arithmetic):
    """It has a kernel of its own. Its last points are padding."""
    size = 701 * torch.cuda.get_device_properties(0).multi_processor_count + 3
    shapes = {"features": (2, channels, size), "theta": (axes, channels, columns), "beta": (channels, columns)}
    a = {name: torch.randn(shape).to(DTYPES[arithmetic]) for name, shape in shapes.items()}
    a |= {"neighbours": torch.randint(-1, size - 5, (2, k, size)), "positions": 1000 + torch.randn(2, axes, size)}
    a["neighbours"][..., -5:], a["features"][..., -5:], a["positions"][..., -5:] = -1, math.nan, math.inf
    check(ops.flex_conv, a, exactly(ops.flex_conv, a), arithmetic)


@every_arithmetic
def test_flex_pool(arithmetic):
    features, neighbours = torch.randn(2, 19, 50).to(DTYPES[arithmetic]), torch.randint(50, (2, 4, 50))
    want = torch.stack([features[b][:, neighbours[b, :3]].amax(1) for b in range(2)])
    neighbours[:, 3], neighbours[0, :, 7], want[0, :, 7] = -1, 50, 0
    check(ops.flex_pool, {"features": features, "neighbours": neighbours}, want, arithmetic)


@pytest.mark.parametrize(("size", "axes", "k"), [(8193, 3, 8), (300, 16, 70), (5, 2, 9), (1, 3, 1), (0, 3, 2)])
def test_knn_is_exact(size, axes, k, device):
    positions = torch.randint(
        12, (1 if size > 999 else 2, axes, size), device=device
    ).float()  # Integers, so that there are exact ties.
    distances = torch.cdist(positions.mT.double(), positions.mT.double()).square().round() - torch.eye(
        size, device=device
    )
    want = (distances * size + torch.arange(size, device=device)).topk(min(k, size), largest=False).indices.mT
    found = ops.knn(positions, k)
    assert found.dtype == torch.int32
    assert torch.equal(found[:, :size].long(), want)
    assert (found[:, size:] == -1).all()


def test_knn_with_nan_positions(device):
    positions = torch.tensor([[[0, math.nan, 1, math.inf]]], device=device)
    assert ops.knn(positions, 4)[0].T.tolist() == [[0, 2, 3, 1], [1, 0, 2, 3], [2, 0, 3, 1], [3, 0, 2, 1]]


def large_clouds(kind, shape):
    points = torch.randn(shape)
    if kind == "lattice":  # Ties, and repeated points.
        points = (points * 3).round()
    elif kind == "clusters":
        points = points * 1e-3 + torch.randn(*shape[:2], 9)[..., torch.randint(9, shape[2:])] * 100
        points[..., 7] = 3e9
    elif kind == "padded":
        points[..., shape[2] // 2 :] = 0
    elif kind == "wild":
        points[:, 0, 5:40], points[:, -1, 100:103], points[:, 0, 200] = torch.nan, torch.inf, -3e38
    return points.cuda()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["normal", "lattice", "clusters", "padded", "wild"])
@pytest.mark.parametrize(
    ("shape", "k"), [((1, 3, 33_001), 16), ((3, 2, 4097), 1), ((2, 3, 5000), 70), ((2, 1, 4096), 32)]
)
def test_knn_in_large_clouds(kind, shape, k):
    points = large_clouds(kind, shape)
    with launched_as():
        found = ops.knn(points, k)
    assert torch.equal(found, Call(KNN, [points], {"k": k}).reference()[0])
