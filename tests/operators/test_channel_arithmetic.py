"""The kernel that runs a program for each channel, against NumPy."""

import numpy as np
import pytest
import torch

from tests.support.arithmetic import channel_arithmetic
from tests.support.engine_plugins import describe, launch
from tests.support.kernels import DTYPES
from trtconv import Error
from trtconv.operators.arithmetic import CHANNEL_ARITHMETIC, NO_SOURCE, Operation

PORTS = [port.name for port in CHANNEL_ARITHMETIC.inputs]


def run(steps, constants, sources, arithmetic, channels_last, shape):
    inputs = dict(zip(PORTS, (torch.from_numpy(steps), torch.from_numpy(constants), *sources), strict=False))
    return launch(CHANNEL_ARITHMETIC, arithmetic, inputs, torch.empty(shape), channels_last).numpy()


def shaped(pixels, channels):
    return (*pixels, channels) if len(pixels) == 2 else (pixels[0], channels, *pixels[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("pixels", [(2, 13, 21), (1, 1, 1), (3, 2, 5, 7), (2, 131)], ids=str)
def test_random_programs(arithmetic, pixels):
    random = np.random.default_rng(len(pixels))
    for count, channels, channels_last in ((1, 1, True), (2, 27, False), (4, 75, True)):
        widths = random.integers(1, 40, count)
        types = [DTYPES[arithmetic], torch.float32] * 2
        sources = [torch.randn(shaped(pixels, width)).to(dtype) for width, dtype in zip(widths, types, strict=False)]
        sources[0].view(-1)[:3] = torch.tensor([np.nan, np.inf, -0.0])[: sources[0].numel()]
        numbers = random.integers(NO_SOURCE, count, (2, channels))
        operations = [np.full(channels, Operation.LOAD), np.arange(channels) % len(Operation)]
        steps = np.stack([operations, numbers, random.integers(0, widths[numbers])], -1).astype(np.int32)
        constants = random.standard_normal((2, channels), np.float32)
        want = channel_arithmetic(steps, constants, *(source.float().numpy() for source in sources))
        layouts = ["source0", "source2", "source3"] if channels_last and len(pixels) > 2 else []
        got = run(steps, constants, sources, arithmetic, layouts, want.shape)
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=0)


@pytest.mark.gpu
def test_steps_that_name_no_channel_read_nothing():
    steps = np.array([[[1, 0, 3], [1, 1, 0], [1, 9, 0], [1, 0, -2], [99, 0, 0]]], np.int32)
    got = run(steps, np.ones((1, 5), np.float32), [torch.randn(1, 3, 1, 1)], "fp32", [], (1, 5, 1, 1))
    assert got.ravel().tolist() == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("shapes", "refusal"),
    [
        ([(2, 5, 3), (2, 5), (1, 4, 6, 7), (1, 2, 6, 8)], r"source1 has shape \[1, 2, 6, 8\]"),
        ([(2, 5, 3), (2, 5), (1, 4, 6, 7), (1, 2, 42)], "must have 4 axes"),
        ([(2, 5, 3), (2, 5), (1, 4)], "must have 3 to 5 axes"),
        ([(2, 4, 3), (2, 5), (1, 4, 6, 7)], r"steps has shape \[2, 4, 3\]"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, refusal):
    tensors = [torch.zeros(shape, dtype=torch.float32 if index else torch.int32) for index, shape in enumerate(shapes)]
    with pytest.raises(Error, match=refusal):
        describe(CHANNEL_ARITHMETIC, "fp16", dict(zip(PORTS, tensors, strict=False)))
