"""In a trace, the model is told the classes that its sizes and tensors have in a real run."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

from tests.export.programs import Program
from tests.support.graphs import ours
from trtconv_torch import export


@functools.singledispatch
def _by_class(size):
    return 0


_by_class.register(int, lambda size: 1)


def _by_pattern(size):
    match size:
        case int():
            return 1
    return 0


@pytest.mark.parametrize("dynamic", [{"x": [0]}, None])
def test_sizes_and_tensors_have_the_classes_of_a_real_run(tmp_path, dynamic):
    def forward(model, x):
        size = x.shape[0] if dynamic else x[x[:, 0] > 0].shape[0]
        answers = [type(size) is int, type(size / 2) in (float, str), type(size > 1) is bool, size.__class__ is int]
        answers += [isinstance(size, int), np.isscalar(size), _by_class(size), _by_pattern(size)]
        answers += [type(x) is torch.Tensor, type(model.weight) is nn.Parameter, type(x.shape) is torch.Size]
        answers += [isinstance(int, type), type(int) is type, type("Made", (), {}).__name__ == "Made"]
        return x[0, 0] * 0 + torch.tensor([float(answer) for answer in answers])

    path = tmp_path / "model.onnx"
    x, model = torch.randn(3, 4), Program(forward, weight=nn.Parameter(torch.ones(1)))
    assert not export(model, x, path, dynamic, ["x"], check=False).limits
    assert ours(path, {"x": x})[0].tolist() == model(x).tolist() == [1] * 14
    assert "type" not in globals()
