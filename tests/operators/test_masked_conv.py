import random

import pytest
import torch

import trtconv
from tests.support.kernels import DTYPES, assert_close, check, every_arithmetic, exactly
from tests.support.outside import masked_dense
from trtconv_torch import compat, nn, ops


def masks(kind, batch, height, width):
    mask = torch.zeros(1 if kind == "shared" else batch, 1, height, width)
    if kind == "corners":
        mask[..., :: max(height - 1, 1), :: max(width - 1, 1)] = -2
    elif kind == "one pixel":
        mask[-1, 0, height // 2, width // 3] = 0.25
    elif kind != "empty":
        mask = torch.rand(mask.shape) < (2 if kind == "full" else 0.3)
    return mask


def make(
    dtype, kind, batch=3, channels=64, columns=64, size=(20, 27), kernel=(3, 3), groups=1, norm_groups=0, **window
):
    window = window or {"padding": 1}
    output = torch.conv2d(torch.empty(1, 1, *size), torch.empty(1, 1, *kernel), **window).shape[2:]
    shapes = [(batch, norm_groups)] * 2 + [(columns,)] * 2
    return {
        "input": torch.randn(batch, channels, *size).to(dtype),
        "mask": masks(kind, batch, *output),
        "weight": (torch.randn(columns, channels // groups, *kernel) / channels**0.5).to(dtype),
        "bias": torch.randn(columns).to(dtype),
        "norm": tuple(torch.randn(shape) for shape in shapes) if norm_groups else None,
        "fill": 0.5,
        **window,
    }


@every_arithmetic
@pytest.mark.parametrize("kind", ["empty", "full", "one pixel", "corners", "different", "shared"])
def test_masks(kind, arithmetic):
    arguments = make(DTYPES[arithmetic], kind, norm_groups=4) | {"fill": 0.5 if kind == "empty" else 0.0}
    check(ops.masked_conv2d, arguments, exactly(masked_dense, arguments), arithmetic)


@every_arithmetic
@pytest.mark.parametrize("seed", range(10))
def test_random_geometries(seed, arithmetic):
    pick = random.Random(seed)
    axes = lambda *choices: (pick.choice(choices), pick.choice(choices))
    groups = pick.choice([1, 1, 3])
    channels, columns = groups * pick.choice([3, 27, 64, 136]), 3 * pick.choice([1, 10, 32, 96])
    window = {"stride": axes(1, 1, 2), "padding": axes(0, 1, 2), "dilation": axes(1, 2)}
    arguments = make(
        DTYPES[arithmetic],
        "different",
        pick.choice([1, 3]),
        channels,
        columns,
        axes(11, 30, 41),
        axes(1, 3, 5),
        groups,
        pick.choice([0, 3]),
        **window,
    )
    check(ops.masked_conv2d, arguments, exactly(masked_dense, arguments), arithmetic)


@pytest.mark.gpu
def test_a_mask_too_large_to_list_in_one_launch():
    arguments = make(torch.float16, "different", 2, 16, 256, (200, 230))
    check(ops.masked_conv2d, arguments, exactly(masked_dense, arguments), "fp16")


@every_arithmetic
@pytest.mark.parametrize("seed", range(6))
def test_a_background_stands_for_the_pixels_that_were_not_filled(seed, arithmetic):
    pick, dtype = random.Random(seed), DTYPES[arithmetic]
    channels, kernel, groups = pick.choice([(64, (3, 3), 1), (27, (4, 4), 3), (136, (1, 5), 1), (20, (3, 3), 1)])
    window = {"stride": pick.choice([1, 2]), "padding": 1, "dilation": pick.choice([1, 2])}
    a = make(dtype, "different", 2, channels, 72, (19, 30), kernel, groups, **window)
    written = masks(pick.choice(["shared", "different"]), 2, 19, 30)

    def ours(input, mask, weight, bias, fill, norm, stride, padding, dilation):
        is_set = written.to(input.device)
        apart = dict(input_mask=is_set.int(), background=input.where(~is_set, torch.nan))
        listed = torch.ops.trtconv.active_pixels(mask.int())
        window = dict(strides=[stride] * 2, pads=[padding] * 4, dilations=[dilation] * 2, group=groups)
        layer = dict(weight=weight, bias=bias, fills=0, **window, **apart)
        return torch.ops.trtconv.masked_conv(input.where(is_set, torch.nan), *listed, **layer).where(mask, fill)

    check(ours, a, exactly(masked_dense, a), arithmetic)


def test_batch_of_zero(device):
    arguments = make(torch.float32, "empty", batch=0)
    arguments = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    assert ops.masked_conv2d(**arguments).shape == (0, 64, 20, 27)


@pytest.mark.gpu
def test_a_list_of_wild_pixels_touches_nothing_outside():
    pixels = torch.randint(-(2**31), 2**31 - 1, (1, 1, 9, 9), dtype=torch.int32, device="cuda")
    input, weight = torch.ones(1, 8, 9, 9, device="cuda"), torch.ones(8, 8, 1, 1, device="cuda")
    output = torch.ops.trtconv.masked_conv(input, pixels, pixels.new_full((1,), 2**30), weight)
    assert (output[0, :, -1, -1] == 8).all()


def test_a_mask_of_the_wrong_size_is_an_error_with_both_shapes():
    with pytest.raises(trtconv.Error, match=r"mask has shape \[3, 1, 20, 27\], but \[3, 1, 18, 25\]"):
        ops.masked_conv2d(**make(torch.float32, "full") | {"padding": 0})


@pytest.mark.parametrize("batched", [True, False])
def test_the_published_extensions_arguments(batched):
    a = make(torch.float64, "shared", 2 if batched else 1, 8, 8, kernel=(3, 1), norm_groups=2)
    rows, columns = a["mask"][0, 0].nonzero(as_tuple=True)
    mean, rstd, gamma, beta = a["norm"]
    call = lambda groups, rows: compat.forward(
        a["input"] if batched else a["input"][0],
        torch.empty(0),
        a["weight"],
        a["bias"],
        1,
        1,
        True,
        0.5,
        groups,
        gamma,
        beta,
        mean[..., None],
        rstd[..., None],
        1e-5,
        rows,
        columns,
    )
    for groups, norm in ((2, a["norm"]), (-999, None)):
        want = exactly(masked_dense, a | {"norm": norm})
        assert_close(call(groups, rows)[0], want if batched else want[0], 1e-12)
    with pytest.raises(trtconv.Error, match="nonzero_x holds an index outside"):
        call(2, rows + 20)


def test_ceasc_tower_follows_its_definition():
    tower, x = nn.CeascTower(64, 5, fill=-5).double(), torch.randn(2, 64, 9, 11).double()
    mask, context = tower.mask(x) >= 0, tower.pointwise(x)
    grouped = context.reshape(2, 32, -1)
    features = x
    for conv, gamma, beta in zip(tower.convs, tower.gammas, tower.betas, strict=True):
        norm = grouped.mean(2), (grouped.var(2) + 1e-5).rsqrt(), gamma.data.normal_(), beta.data.normal_()
        features = (masked_dense(features, mask, conv.weight, conv.bias, padding=1, norm=norm) + context).relu()
    assert_close(
        tower(x)[0], masked_dense(features, mask, tower.predict.weight, tower.predict.bias, padding=1, fill=-5), 1e-10
    )
