"""The INT8 layers against integer arithmetic in NumPy."""

import numpy as np
import pytest
import torch

import trtconv
import trtconv_torch  # noqa: F401
from tests.support.kernels import DTYPES, TOLERANCES, WAYS, assert_close, launched_as

ACTIVATIONS = {"none": lambda x: x, "relu": lambda x: np.maximum(x, 0), "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2}


def packed(integers):
    padding = [(0, 0)] * (integers.ndim - 1) + [(0, -integers.shape[-1] % 16)]
    return torch.from_numpy(np.pad(integers, padding).astype(np.int8).view(np.int32))


def assert_within_a_step(words, values, step, label):
    got, channels = words.cpu().numpy().view(np.int8).astype(int)[: len(values)], values.shape[1]
    gaps = np.abs(got[:, :channels] - np.clip(np.rint(values / step), -128, 127))
    assert gaps.max(initial=0) <= 1 and np.count_nonzero(gaps) <= 1 + gaps.size // 1000, label
    assert not got[:, channels:].any(), label


def in_every_way(function, arguments, device):
    arguments = {key: value.to(device) if torch.is_tensor(value) else value for key, value in arguments.items()}
    yield "as PyTorch launches it", function(**arguments)
    for way, settings in WAYS.items() if device == "cuda" else ():
        with launched_as(**settings):
            yield way, function(**arguments)


@pytest.mark.parametrize("seed", range(36))
def test_random_layers(seed, device):
    rng, arithmetic = np.random.default_rng(seed), ("fp16", "fp32", "bf16")[seed % 3]
    inputs, outputs = rng.choice([1, 5, 16, 24, 32, 40, 64, 100, 128, 144, 256], 2)
    taps, sources, rows = rng.choice([1, 3, 8, 27]), rng.integers(1, 400), rng.choice([1, 127, 129, 700])
    count = rng.choice([0, 1, rows // 2, rows, rows, rows])
    x, w, skip = (rng.integers(-128, 128, s) for s in ((sources, inputs), (outputs, taps, inputs), (rows, outputs)))
    neighbours = rng.integers(-sources, sources + 2, (taps, rows), np.int32)
    scale = torch.tensor(rng.uniform(0.5, 2, outputs) / (2**12 * (taps * inputs) ** 0.5)).to(DTYPES[arithmetic])
    bias, residual = torch.randn(outputs), torch.randn(rows, outputs).to(scale.dtype)
    has_floats, has_packed = [(1, 0), (0, 1), (0, 1), (1, 1)][seed % 4]
    activation = rng.choice(list(ACTIVATIONS)).item()
    arguments = dict(packed_features=packed(x), map=torch.from_numpy(neighbours), packed_weight=packed(w))
    arguments |= dict(count=torch.tensor([count], dtype=torch.int32), scale=scale, bias=bias, activation=activation)
    arguments |= dict(float_output=has_floats, output_step=0.021 * has_packed)

    gathered = np.where(((neighbours >= 0) & (neighbours < sources))[..., None], x[neighbours % sources], 0)
    sums = gathered.transpose(1, 0, 2).reshape(rows, -1).astype(float) @ w.reshape(outputs, -1).T
    want = sums * scale.double().numpy() + bias.numpy()
    if rng.random() < 0.3:
        want, arguments["residual"] = want + residual.double().numpy(), residual
    if rng.random() < 0.5:
        want, arguments["packed_residual"], arguments["residual_step"] = want + skip * 0.013, packed(skip), 0.013
    want = ACTIVATIONS[activation](want)[:count]

    for way, (floats, words) in in_every_way(torch.ops.trtconv.sparse_conv_int8, arguments, device):
        if has_floats:
            assert floats.dtype == scale.dtype
            assert_close(floats[:count], want, TOLERANCES[arithmetic], way)
        if has_packed:
            assert_within_a_step(words, want, 0.021, way)


@pytest.mark.parametrize("channels", [1, 8, 13, 16, 24, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_are_rounded_to_even_and_saturated(channels, dtype, device):
    features = torch.randint(-600, 600, (300, channels)).to(dtype) / 4
    features[0], features[1], features[200:] = torch.inf, -torch.inf, torch.nan
    arguments = dict(features=features, count=torch.tensor([200], dtype=torch.int32), step=0.5)
    want = packed(np.clip(np.rint(features[:200].double().numpy() * 2), -128, 127))
    for way, words in in_every_way(torch.ops.trtconv.quantize_rows, arguments, device):
        assert torch.equal(words[:200].cpu(), want), way


def test_the_longest_sum_fits_and_a_longer_one_is_refused(device):
    def run(taps):
        x, w = packed(np.full((1, 4096), -128)), packed(np.full((1, taps, 4096), -128))
        neighbours = torch.zeros(taps, 1, dtype=torch.int32)
        return torch.ops.trtconv.sparse_conv_int8(x.to(device), neighbours.to(device), w.to(device))[0].item()

    assert run(31) == 31 * 4096 * 128**2
    with pytest.raises(trtconv.Error, match="too large for sums in int32"):
        run(32)
