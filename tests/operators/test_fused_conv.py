"""A 3D convolution with the work around it, and a norm alone, against PyTorch."""

import os
import random

import pytest
import torch

import trtconv
from tests.support.fused import Layer, by_pytorch, random_conv, random_norm
from tests.support.kernels import DTYPES, TOLERANCES, assert_close
from trtconv import native

ROUNDS = int(os.environ.get("TRTCONV_FUZZ_ROUNDS", 120))
HALF, FLOAT = torch.float16, torch.float32
WINDOW = {"strides": [1] * 3, "pads": [1] * 6, "dilations": [1] * 3}
TILES = [(width, squares) for width in (32, 64, 96) for squares in (1, 2, 3, 4)]


def tactics(layer, tiles=TILES):
    """For each kernel that supports the layer, and for each tile that `hopper_patches` has for it."""
    named = [native.Tactic(portable=1, kernel=name) for name in ("portable_patches", "separate_passes")]
    named += [native.Tactic(kernel=name) for name in ("hopper_patches", "separate_passes")]
    for tactic in [*named, *(native.Tactic(*tile, kernel="hopper_patches") for tile in tiles)]:
        try:
            got = layer.run(tactic)
        except trtconv.Error as error:
            assert "no kernel" in str(error) and tactic.kernel != "separate_passes"
        else:
            yield tactic, f"{tactic.kernel}, {tactic.tile_columns} by {tactic.splits}, on {layer}", got


def check_every_kernel(layer, tolerance, tiles=TILES):
    want = layer.expected()
    for tactic, label, got in tactics(layer, tiles):
        again = layer.run(tactic)
        for name in want:
            assert_close(got[name], want[name], tolerance, f"{name} of {label}")
            assert torch.equal(got[name], again[name]), label


def block(channels, columns, size, outputs, batch=1, **attributes):
    x, weight = torch.randn(batch, channels, *size), torch.randn(columns, channels, 3, 3, 3) / (27 * channels) ** 0.5
    tensors = {"input": x.half(), "input_table": torch.randn(batch, 3, channels), "weight": weight.half()}
    return Layer(tensors | {"bias": torch.randn(columns)}, WINDOW | attributes, outputs, HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_layers_on_every_kernel(seed):
    pick, arithmetic = random.Random(seed), ("fp16", "fp16", "bf16")[seed % 3]
    check_every_kernel(random_conv(pick, DTYPES[arithmetic]).cuda(), TOLERANCES[arithmetic], pick.sample(TILES, 4))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(ROUNDS // 4))
def test_random_norms(seed):
    arithmetic = ("fp16", "fp16", "bf16")[seed % 3]
    layer = random_norm(random.Random(seed), DTYPES[arithmetic]).cuda()
    ((name, want),) = layer.expected().items()
    assert_close(layer.run()[name], want, TOLERANCES[arithmetic], layer)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "size"), [(1, (41, 50, 45)), (3, (20, 44, 33)), (150, (9, 5, 6))])
def test_a_block_sums_the_moments_of_several_tiles_and_images(batch, size):
    norm = {"norm": "group", "norm_groups": 20, "norm_epsilon": 1e-5}
    check_every_kernel(block(16, 40, size, {"output": HALF, "table": FLOAT}, batch, **norm).cuda(), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("deviation", [0.0, 1.0])
def test_moments_are_accurate_beside_a_large_mean(deviation):
    norm = {"norm": "group", "norm_groups": 32, "norm_epsilon": 1e-5}
    layer = block(16, 32, (30, 31, 33), {"output": HALF, "table": FLOAT}, **norm).cuda()
    layer.tensors["bias"] += 1000
    layer.tensors["weight"] *= deviation
    for _, label, got in tactics(layer):
        want = by_pytorch({"input": got["output"]}, norm)["table"]
        assert_close(got["table"][:, 0], want[:, 0], 3e-7, label)
        assert_close(got["table"][:, 1], want[:, 1], 1e-4 if deviation else 1e-3, label)


@pytest.mark.gpu
def test_padding_stays_zero_after_a_table():
    layer = block(16, 8, (3, 9, 10), {"output": HALF}).cuda()
    layer.tensors["input_table"][:] = torch.tensor([0.0, 0.0, 1.0])[:, None]
    layer.tensors["weight"][:], layer.tensors["bias"][:] = 1, 0
    ones = torch.ones(1, 16, 3, 9, 10)
    want = torch.conv3d(ones, torch.ones(8, 16, 3, 3, 3), padding=1)
    assert all(torch.equal(got["output"].float().cpu(), want) for _, _, got in tactics(layer))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, FLOAT])
def test_a_channel_norm_takes_zeros_and_large_values_and_keeps_nan_to_its_pixel(dtype):
    x = torch.randn(1, 96, 2, 3, 5)
    x[..., 0], x[..., 1], x[0, 7, 1, 1, 2] = 0, 60000, torch.nan
    norm = {"norm": "channel", "norm_floor": 1e-12}
    got = Layer({"input": x.to(dtype)}, norm, {"normalised": HALF}, HALF).cuda().run()["normalised"]
    want = torch.nn.functional.normalize(x.to(dtype).float(), dim=1)
    torch.testing.assert_close(got.float().cpu(), want, rtol=1e-3, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("tensors", "attributes", "outputs", "message"),
    [
        ({"input_table": (1, 3, 8)}, {}, {"output": HALF}, r"input_table has shape .* but \[1, 3, 16\]"),
        ({"second_table": (1, 3, 16)}, {}, {"output": HALF}, "a table needs its source"),
        ({"residual": (1, 8, 3, 4, 5)}, {}, {"output": HALF}, "only it has an FP32 residual"),
        ({"input": (1, 16, 3, 4, 5)}, {}, {"output": HALF}, "an FP32 input has no table"),
        ({}, {}, {"output": HALF, "table": FLOAT}, "a norm gives its result"),
        ({}, {"norm": "channel"}, {"output": HALF, "table": FLOAT}, "a norm gives its result"),
        ({}, {"norm": "group"}, {"table": FLOAT}, "gives its output, or that of its norm"),
        ({}, {"norm": "group"}, {"output": FLOAT, "table": FLOAT}, "an FP32 output has no norm"),
        ({}, {"norm": "group"}, {"normalised": FLOAT}, "the output 'normalised' cannot have ONNX type 1"),
        ({}, {"norm": "group", "norm_groups": 3}, {"normalised": HALF}, "3 groups do not divide 8"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(tensors, attributes, outputs, message):
    given = block(16, 8, (3, 4, 5), {"output": HALF}).tensors | {name: torch.ones(x) for name, x in tensors.items()}
    with pytest.raises(trtconv.Error, match=message):
        Layer(given, WINDOW | attributes, outputs, HALF).place()
