"""The LayerNorm kernel, against PyTorch in FP64."""

import pytest
import torch

from tests.support.engine_plugins import describe, launch
from tests.support.kernels import DTYPES, TOLERANCES, assert_close
from trtconv import Error
from trtconv.operators.arithmetic import LAYER_NORM


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("shape", [(2, 37, 256), (3, 5, 7, 24), (131, 3), (1001,), (9, 1032), (5, 1)], ids=str)
def test_rows_of_any_width(arithmetic, shape):
    torch.manual_seed(0)
    x, residual = ((3 * torch.randn(shape) + offset).to(DTYPES[arithmetic]) for offset in (0, 20))
    scale, bias = torch.randn(2, shape[-1])
    for given in ({}, {"bias": bias}, {"residual": residual}, {"bias": bias, "residual": residual}):
        total, shift = x.double() + given.get("residual", 0), given.get("bias", 0 * bias).double()
        want = torch.nn.functional.layer_norm(total, shape[-1:], scale.double(), shift, 0.25)
        got = launch(LAYER_NORM, arithmetic, {"input": x, "scale": scale} | given, torch.empty_like(x), epsilon=0.25)
        if want.norm() < 1e-9:
            assert not got.any()
        else:
            assert_close(got, want, TOLERANCES[arithmetic], list(given))


@pytest.mark.gpu
def test_squares_beyond_fp16_and_a_nan_in_one_row():
    x = 10_000 * torch.randn(6, 64).clamp(-3, 3).half()
    x[2, 9] = torch.nan
    got = launch(LAYER_NORM, "fp16", {"input": x, "scale": torch.ones(64), "residual": 2 * x}, torch.empty_like(x))
    want = torch.nn.functional.layer_norm(x.float(), (64,))
    torch.testing.assert_close(got.float(), want, rtol=2e-3, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("port", ["scale", "bias", "residual"])
def test_shapes_that_do_not_fit_are_refused(port):
    inputs = {"input": torch.ones(3, 8), "scale": torch.ones(8), "bias": torch.ones(8), "residual": torch.ones(3, 8)}
    with pytest.raises(Error, match=rf"{port} has shape \[3\]"):
        describe(LAYER_NORM, "fp32", inputs | {port: torch.ones(3)})
