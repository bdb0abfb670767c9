"""The forms of sparse operators that only `build` makes, each against the plain form that it stands for."""

import itertools
import random

import pytest
import torch
from torch.nn import functional

from tests.support.kernels import DTYPES, TOLERANCES, assert_close, check, every_arithmetic, launched_as, on_gpu
from trtconv import Error, native
from trtconv.operators.sparse import OPEN, can_flatten, has_lines
from trtconv_torch import kernels

ours = torch.ops.trtconv


def counted(number, device="cpu"):
    return torch.tensor([number], dtype=torch.int32, device=device)


def by_each_kernel(function, arguments):
    """The results of those that support the layer, whichever the rules prefer."""
    for kernel, portable in itertools.product(("few_channels", "gather", "gemm"), (0, 1)):
        try:
            with launched_as(tactic=native.Tactic(0, 0, portable, kernel=kernel)):
                yield f"{kernel}, portable={portable}", function(**on_gpu(arguments))
        except Error as error:
            assert f"{kernel}=unsupported" in str(error)


def check_each_kernel(function, arguments, want, arithmetic):
    check(function, arguments, want, arithmetic)
    for label, got in by_each_kernel(function, arguments) if arithmetic in ("fp16", "bf16") else ():
        assert_close(got, want, TOLERANCES[arithmetic], label)


def random_level(seed, device):
    """Sites with duplicates, with frames and cells outside the grid, and with wild ones. And a window."""
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rank = pick.choice([2, 3, 3])
    axes = lambda *choices: [pick.choice(choices) for _ in range(rank)]
    grid, rows = [*axes(1, 4, 9)[1:], pick.choice([1, 5, 32, 67, 4000])], pick.choice([1, 40, 700])
    sites = torch.stack([torch.randint(-1, size + 2, (rows,), generator=generator) for size in (2, *grid)], 1)
    sites[3::50, 1:] *= 2**17
    window = {"kernel_shape": [*axes(1, 2, 3)[1:], pick.choice([2, 3, 3, 3])], "strides": axes(1, 1, 2)}
    return sites.int().to(device), grid, window | {"pads": axes(0, 1, 2) * 2, "dilations": axes(1, 1, 1, 2)}


@pytest.mark.parametrize("seed", range(12))
def test_a_bitmap_has_the_sites_and_the_maps_of_a_hash_table(seed, device):
    sites, grid, window = random_level(seed, device)
    window |= {"transposed": int(seed % 4 == 3)}
    count, frames = counted(len(sites) - len(sites) // 8, device), {"spatial_shape": grid, "batch_size": 2}
    plain, found, _ = ours.sparse_sites(sites.cpu(), count.cpu(), **window, spatial_shape=grid, capacity=OPEN)
    want = sorted(site for site in plain[: int(found)].tolist() if 0 <= site[0] < 2)
    with launched_as():
        level, cells, found, overflow = ours.sparse_cells(sites, count, **window, **frames, capacity=len(want) + 40)
        assert (level[: int(found)].tolist(), int(overflow)) == (want, 0)
        again = ours.sparse_cells(level, found, kernel_shape=[1] * len(grid), **frames, is_sorted=1)
        assert torch.equal(again[1], cells) and torch.equal(again[0][: len(want)], level[: len(want)])
        if len(want) > 1:
            assert [*map(int, ours.sparse_cells(sites, count, **window, **frames, capacity=1)[2:])] == [1, len(want)]

        arguments, real = (level, sites, found, count), int(count)
        neighbours = ours.sparse_map(*(x.cpu() for x in arguments), **window).to(device)
        assert torch.equal(ours.sparse_map(*arguments, **window, cells=cells, **frames)[:, :real], neighbours[:, :real])
        if has_lines(window):
            lines = ours.sparse_map(*arguments, **window, cells=cells, **frames, lines=1)
            reference = ours.sparse_map(*(x.cpu() for x in arguments), **window, cells=cells.cpu(), **frames, lines=1)
            assert torch.equal(lines[:, :real].cpu(), reference[:, :real])


@pytest.mark.gpu
def test_a_bitmap_of_more_words_than_one_pass_takes():
    grid = [41, 700, 700]
    sites = torch.stack([torch.randint(size, (50_000,)) for size in (2, *grid)], 1).int().cuda()
    level, _, count, _ = ours.sparse_cells(sites, kernel_shape=[1] * 3, spatial_shape=grid, batch_size=2)
    assert torch.equal(level[: int(count)], sites.unique(dim=0))


@every_arithmetic
@pytest.mark.parametrize(("channels", "columns"), [(4, 16), (16, 16), (32, 64), (48, 96), (64, 64), (128, 136)])
def test_a_map_of_lines(channels, columns, arithmetic):
    grid, dtype = {"spatial_shape": [5, 9, 40], "batch_size": 1}, DTYPES[arithmetic]
    sites = functional.pad((torch.rand(5, 9, 40) < torch.linspace(0, 0.9, 5)[:, None, None]).nonzero(), (1, 0)).int()
    cells, window = (
        ours.sparse_cells(sites, kernel_shape=[1] * 3, **grid)[1],
        {"kernel_shape": [3] * 3, "pads": [1] * 6},
    )
    a = {"features": torch.randn(len(sites), channels), "weight": torch.randn(columns, 27, channels) / channels**0.5}
    a = {name: x.to(dtype) for name, x in a.items()}
    want = ours.sparse_conv(a["features"].double(), ours.sparse_map(sites, sites, **window), a["weight"].double())
    a["map"] = ours.sparse_map(sites, sites, **window, cells=cells, **grid, lines=1)
    check_each_kernel(lambda **a: ours.sparse_conv(**a, lines=1), a, want, arithmetic)


@every_arithmetic
@pytest.mark.parametrize(
    ("first", "second", "columns", "taps"),
    [(8, 8, 16, 27), (96, 32, 96, 27), (24, 56, 40, 8), (256, 128, 256, 0), (96, 0, 20, 0), (5, 0, 70, 0)],
)
def test_joined_inputs_and_layers_without_a_map(first, second, columns, taps, arithmetic):
    rows, real, dtype = 700, 555, DTYPES[arithmetic]
    x, weight = torch.randn(rows, first + second).to(dtype), torch.randn(columns, taps or 1, first + second).to(dtype)
    x[real:] = torch.nan
    neighbours = torch.randint(-real, real, (taps, rows)).int() if taps else None
    gathered = functional.pad(x.double(), (0, 0, 0, 1))[neighbours.clamp(min=-1)] if taps else x.double()[None]
    want = torch.einsum("trc,otc->ro", gathered[:, :real], weight.double())
    a = {"features": x[:, :first], "joined": x[:, first:] if second else None, "map": neighbours, "weight": weight}
    check_each_kernel(lambda **a: ours.sparse_conv(**a)[:real], a | {"count": counted(real)}, want, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "columns", "taps"), [(16, 20, 27), (24, 64, 8), (48, 48, 27), (96, 192, 27), (64, 128, 9)]
)
@pytest.mark.parametrize("in_int8", [False, True])
def test_every_kernel_skips_taps_by_an_order(channels, columns, taps, in_int8):
    """On more rows than one wave of tiles takes. Small integers make every sum exact."""
    rows, real = 28_100, 28_003
    has = (torch.rand(taps, 9) < torch.linspace(0, 0.9, 9))[:, torch.randint(9, (rows,))]
    neighbours, count = torch.where(has, torch.randint(300, (taps, rows)), -1).int().cuda(), counted(real, "cuda")
    x, weight = (torch.randint(-1, 2, shape).cuda() for shape in ((300, channels), (columns, taps, channels)))
    want = ours.sparse_conv(x.double(), neighbours, weight.double(), count)[:real]
    if in_int8:
        x, weight = (functional.pad(each, (0, -channels % 16)).to(torch.int8).view(torch.int32) for each in (x, weight))
        layer = lambda order: ours.sparse_conv_int8(x, neighbours, weight, count, order=order)[0]
    else:
        layer = lambda order: ours.sparse_conv(x.half(), neighbours, weight.half(), count, order=order)
    order = ours.sparse_order(neighbours, count, sorts_all=1)
    for label, got in by_each_kernel(layer, {"order": order}):
        assert torch.equal(got[:real].double(), want), label
    assert len([*by_each_kernel(layer, {"order": torch.randint_like(order, -(2**31), 2**31 - 1)})]) >= 2


@pytest.mark.gpu
def test_a_plan_serves_any_number_of_rows():
    weight = torch.randn(8, 3, 8, device="cuda")
    for rows in (50, 7, 0, 300):
        before = len(kernels.plans)
        x, neighbours = torch.randn(rows + 1, 8, device="cuda"), torch.randint(-3, rows + 1, (3, rows)).int().cuda()
        want = ours.sparse_conv(x.double(), neighbours, weight.double())
        torch.testing.assert_close(ours.sparse_conv(x, neighbours, weight).double(), want, atol=1e-4, rtol=1e-4)
        assert rows == 50 or len(kernels.plans) == before
    with pytest.raises(Error, match=r"sparse_conv.*features has shape"):
        ours.sparse_conv(x.repeat(1, 2), neighbours, weight)


FUNCTIONS = {
    "none": lambda x: x,
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[1:], eps=0.25),
    "elu": lambda x: functional.elu(x, 0.25),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": functional.hardswish,
}


@every_arithmetic
@pytest.mark.parametrize(
    ("function", "first", "second"), [*zip(FUNCTIONS, (3, 70, 16, 1, 9, 8), (12, 61, 0, 1, 7, 8), strict=True)]
)
def test_a_function_of_joined_rows(function, first, second, arithmetic):
    x, residual = (3 * torch.randn(2, 300, first + second)).to(DTYPES[arithmetic])
    scale, bias = torch.randn(2, first + second)
    want = (FUNCTIONS[function](x.double()) * scale + bias + residual).relu()[:277]
    a = {"features": x[:, :first], "joined": x[:, first:] if second else None, "count": counted(277)}
    a |= {"scale": scale, "bias": bias, "residual": residual}
    check(
        lambda **a: ours.activate_rows(**a, function=function, parameter=0.25, activation="relu")[:277],
        a,
        want,
        arithmetic,
    )


@pytest.mark.parametrize(("channels", "grid"), [(16, [2, 5, 7]), (5, [3, 1, 4])])
def test_a_dense_map_in_every_order(channels, grid, device):
    sites = torch.stack([torch.randint(-1, size + 1, (150,)) for size in (2, *grid)], 1).int()
    features, shape = torch.randn(150, channels).half(), {"batch_size": 2, "spatial_shape": grid}
    volume = ours.to_dense(features, sites, **shape)
    for order, channels_last in itertools.product(filter(can_flatten, itertools.permutations(range(5))), (False, True)):
        with launched_as(channels_last=channels_last):
            got = ours.to_dense(features.to(device), sites.to(device), **shape, permutation=order)
        assert torch.equal(got.cpu(), volume.permute(order).flatten(1, 2)), order
