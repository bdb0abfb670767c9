"""PyTorch's random numbers are checked by their values, and those that a file would freeze are refused."""

import random
import time

import numpy as np
import pytest
import torch
from torch.nn import functional as f

import trtconv
from tests.export.programs import Program
from tests.support.graphs import ours
from trtconv_torch import export

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
X = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))


def draws(_, x):
    weights = x.flatten(1).exp()
    return [
        torch.randn_like(x) - torch.randn_like(x),
        weights.multinomial(120),
        weights.multinomial(3, True),
        x + torch.rand(x.shape) * torch.randint(-2, 5, x.shape),
        f.dropout(x, 0.3) + f.dropout2d(x, 0.5) + x.sigmoid().bernoulli(),
        torch.normal(x, 0.1) + x.clone().normal_(1, 2) + x.clone().uniform_(-1, 3),
        f.gumbel_softmax(x),
        x[:, torch.randperm(4)],
    ]


def test_random_outputs_are_checked_and_stay_random(tmp_path):
    state, path = torch.get_rng_state(), tmp_path / "model.onnx"
    assert export(Program(draws), X, path, input_names=["x"]).checked
    assert torch.equal(state, torch.get_rng_state())
    difference, choices, *_ = ours(path, {"x": X})
    assert difference.std() > 1
    assert (np.sort(choices) == np.arange(120)).all()
    trtconv.build(path, tmp_path / "model.engine", "fp32")


def test_noise_hides_no_difference(tmp_path):
    model = Program(lambda _, x: torch.randn_like(x) + x * (1.1 if torch.compiler.is_exporting() else 1))
    with pytest.raises(trtconv.Error, match="differs from the model"):
        export(model, X, tmp_path / "model.onnx")


def reseeded(_, x):
    torch.manual_seed(0)
    return x + torch.randn_like(x)


@pytest.mark.parametrize(
    ("function", "words", "check"),
    [
        (reseeded, r"(?s)seed of its own.*test_randomness.py", False),
        (lambda _, x: x + np.random.normal(), "repeat one draw", False),
        (lambda _, x: -x if random.random() < 1e-6 else x, "repeat one draw", False),
        (lambda _, x: -x if np.random.rand() > 0.99999 else x, "repeat one draw", False),
        (lambda _, x: x * (time.perf_counter_ns() % 9973), "another result each time", True),
    ],
)
def test_what_a_file_would_freeze_is_refused(function, words, check, tmp_path):
    with pytest.raises(trtconv.Error, match=words):
        export(Program(function), X, tmp_path / "model.onnx", check=check)


def test_a_draw_that_matters_only_in_training_is_harmless(tmp_path):
    model = Program(lambda model, x: -x if np.random.rand() > 0.3 or not model.training else x)
    assert export(model, X, tmp_path / "model.onnx").checked
