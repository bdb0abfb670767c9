"""The kernel that runs a program for each channel, against NumPy."""

import numpy as np
import pytest
import torch

from tests.support.arithmetic import channel_arithmetic
from tests.support.kernels import DTYPES, Guarded
from trtconv import Error, native
from trtconv.operators.arithmetic import CHANNEL_ARITHMETIC, NO_SOURCE, Operation
from trtconv_torch.kernels import ONNX_TYPES


def layer_for(tensors, arithmetic):
    types = tuple(ONNX_TYPES[tensor.dtype] for tensor in tensors)
    attributes = CHANNEL_ARITHMETIC.node_attributes({}) | {"arithmetic": arithmetic, "input_types": types}
    return native.Layer(CHANNEL_ARITHMETIC.node_type, attributes)


def launch(steps, constants, sources, arithmetic, channels_last, shape):
    tensors = [torch.from_numpy(steps), torch.from_numpy(constants), *sources, torch.empty(shape)]
    guarded = [Guarded(x.cuda(), last) for x, last in zip(tensors, (False, False, *channels_last, False), strict=True)]
    for copy, tensor in zip(guarded[:-1], tensors, strict=False):
        copy.view.copy_(tensor)
    described = (native.Tensor * len(guarded))(*(each.describe() for each in guarded))
    layer_for(tensors[:-1], arithmetic).launch(described, 0, torch.cuda.current_stream().cuda_stream)
    guarded[-1].check_written()
    return guarded[-1].view.cpu().numpy()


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
        layouts = [channels_last and len(pixels) > 2 and number != 1 for number in range(count)]
        got = launch(steps, constants, sources, arithmetic, layouts, want.shape)
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=0)


@pytest.mark.gpu
def test_steps_that_name_no_channel_read_nothing():
    steps = np.array([[[1, 0, 3], [1, 1, 0], [1, 9, 0], [1, 0, -2], [99, 0, 0]]], np.int32)
    got = launch(steps, np.ones((1, 5), np.float32), [torch.randn(1, 3, 1, 1)], "fp32", [False], (1, 5, 1, 1))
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
    described = [native.Tensor.of(0, ONNX_TYPES[x.dtype], native.LINEAR, x.shape) for x in tensors]
    with pytest.raises(Error, match=refusal):
        layer_for(tensors, "fp16").describe_outputs((native.Tensor * (len(shapes) + 1))(*described))
