"""`register_function`, under each name by which a model reaches a function."""

import functools

import numpy as np
import pytest
import torch

import trtconv
from tests.export.programs import Program
from tests.support.graphs import assert_same, ours
from trtconv_torch import export, register_function

X = torch.linspace(-1, 1, 6).view(2, 3)


def _outside(function, x):
    return torch.from_numpy(function(x.numpy()))


def sine(x):
    return _outside(np.sin, x)


another_name, compiled = sine, functools.partial(_outside, np.exp)


class Coder:
    scale = 3

    def decode(self, x):
        return _outside(np.cos, x) * self.scale

    @staticmethod
    def limit(x):
        return _outside(np.tanh, x)


class Extension(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        raise NotImplementedError("it needs a GPU")


extension = Extension.apply


@pytest.fixture
def register():
    functions = []
    yield lambda function, replacement: functions.append(function) or register_function(function, replacement)
    for function in functions:
        register_function(function, function)


def test_functions_and_methods_are_replaced_under_every_name(register, tmp_path):
    def forward(model, x):
        parts = sine, another_name, model.held, compiled, model.coder.decode, model.bound, Coder.limit
        return torch.stack([part(x) for part in parts]), extension(x) + Extension.apply(x)

    model, path = Program(forward, held=sine, coder=Coder(), bound=Coder().decode), tmp_path / "model.onnx"
    register(sine, torch.sin)
    register(compiled, torch.exp)
    register(Coder.decode, lambda coder, x: x.cos() * coder.scale)
    register(Coder.limit, torch.tanh)
    register(Extension.apply, torch.neg)
    report = export(model, X, path, input_names=["x"])
    want = [*[X.sin()] * 3, X.exp(), *[3 * X.cos()] * 2, X.tanh()]
    assert_same(ours(path, {"x": X}), [torch.stack(want).numpy(), -2 * X.numpy()])
    assert report.replaced == {"": "sine, partial, Coder.decode, Coder.limit, Extension"}
    assert "needs a GPU" in report.uncompared[""]
    assert another_name is sine is model.held and "apply" not in vars(Extension)


@pytest.mark.slow
def test_a_replacement_that_differs_is_refused(register, tmp_path):
    register(sine, torch.cos)
    with pytest.raises(trtconv.Error, match=r"(?s)registered for sine differs.*test_registered_functions.py"):
        export(Program(lambda _, x: sine(x)), X, tmp_path / "model.onnx")


@pytest.mark.parametrize("function", [torch.nn.ReLU, torch.nn.functional.relu, len, 3])
def test_what_is_no_function_of_the_model_is_refused(function):
    with pytest.raises(trtconv.Error, match=r"register_layer|not the model's own"):
        register_function(function, torch.sin)
