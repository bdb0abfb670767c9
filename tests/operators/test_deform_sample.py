import math
import random

import pytest
import torch

import trtconv
from tests.support.kernels import DTYPES, check, every_arithmetic
from tests.support.outside import sample_by_grid
from trtconv_torch import ops


def make(
    dtype,
    batch=2,
    size=(19, 23),
    groups=4,
    width=16,
    kernel_size=(3, 3),
    stride=(1, 1),
    padding=(1, 1),
    dilation=(1, 1),
    sigma=2.0,
    **options,
):
    output = [
        (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, k, s, p, d in zip(size, kernel_size, stride, padding, dilation, strict=True)
    ]
    samples = groups * (math.prod(kernel_size) - options.get("remove_center", 0))
    return {
        "input": torch.randn(batch, *size, groups * width).to(dtype),
        "offset": (sigma * torch.randn(batch, *output, 2 * samples)).to(dtype),
        "mask": torch.randn(batch, *output, samples).to(dtype),
        **dict(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation, groups=groups, **options),
    }


def random_case(seed, dtype):
    pick = random.Random(seed)
    axes = lambda *choices: (pick.choice(choices), pick.choice(choices))
    kernel = pick.choice([(3, 3), (3, 3), (3, 5), (2, 3), (5, 5)])
    options = {
        "offset_scale": pick.choice([1.0, 0.5, 2.0]),
        "softmax": pick.random() < 0.5,
        "remove_center": kernel[0] % 2 == 1 and pick.random() < 0.3,
    }
    return make(
        dtype,
        pick.choice([1, 3]),
        axes(9, 14, 33, 50),
        pick.choice([1, 3, 4, 10]),
        pick.choice([3, 8, 16, 32]),
        kernel,
        axes(1, 1, 2),
        axes(0, 1, 2),
        axes(1, 1, 2),
        pick.choice([1, 2, 12]),
        **options,
    )


@every_arithmetic
@pytest.mark.parametrize("seed", range(14))
def test_matches_grid_sample(seed, arithmetic):
    arguments = random_case(seed, DTYPES[arithmetic])
    check(ops.deform_sample, arguments, sample_by_grid(**arguments), arithmetic)


@every_arithmetic
@pytest.mark.parametrize("groups", [3, 8])
def test_reads_dcnv4s_packed_tensor(groups, arithmetic):
    arguments = make(DTYPES[arithmetic], groups=groups)
    packed = torch.cat([arguments[name].unflatten(3, (groups, -1)) for name in ("offset", "mask")], 4).flatten(3)
    packed = torch.nn.functional.pad(packed, (0, -packed.shape[3] % 8), value=math.nan)
    check(ops.deform_sample, arguments | {"offset": packed, "mask": None}, sample_by_grid(**arguments), arithmetic)


@every_arithmetic
@pytest.mark.parametrize("width", [3, 16])
def test_wild_offsets_contribute_zero(width, arithmetic):
    arguments = make(DTYPES[arithmetic], width=width)
    spoiled = torch.rand(arguments["offset"].shape) < 0.2
    want = sample_by_grid(**arguments | {"offset": arguments["offset"].masked_fill(spoiled, 1000)})
    wild = torch.tensor([math.nan, math.inf, -math.inf, 3e9, -1e30, 6e4, -1.3e7])[torch.randint(7, spoiled.shape)]
    check(
        ops.deform_sample,
        arguments | {"offset": torch.where(spoiled, wild.to(DTYPES[arithmetic]), arguments["offset"])},
        want,
        arithmetic,
    )


@every_arithmetic
def test_a_wide_map_with_wider_offsets(arithmetic):
    arguments = make(DTYPES[arithmetic], batch=1, size=(3, 2100), groups=1)
    arguments["offset"] = torch.full(arguments["offset"].shape, 0.3)
    check(
        lambda **a: ops.deform_sample(**a)[:, :, -32:], arguments, sample_by_grid(**arguments)[:, :, -32:], arithmetic
    )


def test_a_mask_of_the_wrong_size_is_named():
    with pytest.raises(trtconv.Error, match=r"mask has shape \[2, 19, 23, 9\], but \[2, 19, 23, 36\]"):
        ops.deform_sample(**make(torch.float32) | {"mask": torch.zeros(2, 19, 23, 9)})
