"""An export is held against the model, and a refusal says where and what to do."""

import math
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import trtconv
from tests.export.programs import Program
from trtconv_torch import export, register_layer
from trtconv_torch.exporting import self_test
from trtconv_torch.internals.hooks import Hook

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
X = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_a_mismatch_on_the_example_is_an_error_unless_the_check_is_off(path):
    model = Program(lambda _, x: x * (1.01 if torch.compiler.is_exporting() else 1))
    with pytest.raises(trtconv.Error, match=r"'output', the relative error is 0.01.*check=False"):
        export(model, X, path)
    assert not path.exists()
    assert export(model, X, path, check=False).checked == []


def test_a_check_that_cannot_run_is_an_error(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(trtconv.Error, match=r"(?s)cannot be checked.*onnxruntime.*check=False"):
        export(nn.ReLU(), X, path)
    assert not path.exists()


def in_file(wrong, right):
    return Program(lambda _, *inputs: (wrong if torch.compiler.is_exporting() else right)(*inputs))


@pytest.mark.parametrize("shape", [(50, 3), (3, 50, 2), (150,)])
def test_large_columns_hide_no_small_one(path, shape):
    x = torch.randn(shape) + 3e6
    is_small = torch.zeros(shape, dtype=torch.bool)
    is_small[..., 1] = True
    x[is_small] = torch.rand(int(is_small.sum()))
    with pytest.raises(trtconv.Error, match=r"differs from the model on the example.* at index 1 of axis"):
        export(in_file(lambda x: x + is_small * 0.5, torch.clone), x, path)


def test_a_common_offset_hides_no_difference(path):
    with pytest.raises(trtconv.Error, match="differs from the model on the example"):
        export(in_file(lambda x: 1000 + 1.5 * x, lambda x: 1000 + x), X, path)


@pytest.mark.parametrize(
    "example", [torch.ones(4, 6), torch.zeros(4, 6), X[:1, 0, 0].expand(4, 6), torch.ones(4, 6).long()]
)
def test_an_example_of_equal_values_hides_no_difference(path, example):
    with pytest.raises(trtconv.Error, match="on other values than the example's"):
        export(in_file(lambda x: x.amax(0), lambda x: x.amin(0)), example, path)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_it_runs_for_types_that_the_cpu_runner_lacks(path, dtype):
    conv, x = nn.Conv2d(4, 4, 3).to(dtype), X.to(dtype)
    assert len(export(conv, x, path, {"input": [2]}).checked) > 2
    model = in_file(lambda x: conv(x).flip(1), conv)
    with pytest.raises(trtconv.Error, match="differs from the model"):
        export(model, x, path)


def test_an_input_that_needs_its_fp64_digits_is_named(path):
    model, now = (
        Program(lambda _, x, now, then: x * (now - then).float()),
        torch.tensor(1.7e9 + 0.25, dtype=torch.float64),
    )
    with pytest.raises(trtconv.Error, match="FP64 digits of 'now'"):
        export(model, (X, now, now.floor().float().double()), path, input_names=["x", "now", "then"])
    assert export(model, (X, now / 1e9, now / 3e9), path).checked


def test_no_probe_has_three_times_the_example_s_elements(path):
    model = Program(lambda _, x: x + functional.interpolate(functional.avg_pool3d(x, 8), scale_factor=8.0))
    with pytest.warns(match="% 8 == 0"):
        report = export(model, torch.randn(1, 1, 16, 16, 16), path, {"x": [0, 2, 3, 4]}, ["x"])
    sizes = [math.prod(shapes["x"]) / 16**3 for shapes in report.checked]
    assert 1 < max(sizes) <= 3
    assert all(any(shapes["x"][axis] > size for shapes in report.checked) for axis, size in ((0, 1), (2, 16), (4, 16)))


def test_a_pytorch_whose_hooks_have_moved_is_refused(path, monkeypatch):
    self_test.prove_hooks.cache_clear()
    monkeypatch.setattr(Hook.OPERATOR, "_value_", ())
    with pytest.raises(trtconv.Error, match="cannot follow the tracer of PyTorch"):
        export(nn.ReLU(), X, path)


def test_ties_fail_no_export(path):
    model = Program(lambda _, x: (x.relu().topk(5).indices, x.round().argsort()))
    assert export(model, X, path, {"x": [0]}, ["x"]).limits == ()


def test_indices_stay_valid_at_other_sizes(path):
    inputs = torch.randn(10, 3), torch.tensor([9, 0, 3])
    report = export(Program(lambda _, x, rows: x[rows]), inputs, path, {"x": [0], "rows": [0]}, ["x", "rows"])
    assert report.limits == ()
    assert any(shapes["x"][0] > 10 and shapes["rows"][0] > 3 for shapes in report.checked)


def test_a_registered_function_that_differs_from_the_layer_is_refused(path):
    class Gumbel(nn.Module):
        def forward(self, x):
            return x.sigmoid()

    model = nn.Sequential(nn.ReLU(), Gumbel())
    register_layer(Gumbel, lambda _, x: x.tanh())
    with pytest.raises(trtconv.Error, match="registered for Gumbel differs"):
        export(model, X, path)
    assert not path.exists()


def test_a_layer_that_runs_only_in_later_frames_is_compared_too(path):
    class Align(nn.Module):
        def forward(self, x):
            return x.sigmoid()

    def forward(model, x):
        model.last = x if model.last is None else x + model.align(model.last)
        return model.last

    register_layer(Align, lambda _, x: x.tanh())
    with pytest.raises(trtconv.Error, match="registered for Align differs"):
        export(Program(forward, align=Align(), last=None), X, path)


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.numpy() * 2)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, x: Compiled.apply(x), "Compiled is a function.*register_layer.*--plugin-lib"),
        (lambda _, x: torch.linalg.eigvalsh(x[..., :5]), "register_layer"),
        (lambda _, x: x * 2 if len(x[x > 0]) else x, "any number of rows alike"),
    ],
)
def test_a_refusal_names_the_line_and_the_layer(path, function, words):
    with pytest.raises(trtconv.Error, match=rf"(?s)export/\w+.py, line \d+.*layer '0'.*{words}") as refusal:
        export(nn.Sequential(Program(function)), X, path, follow_example=True)
    assert "follow_example=True" not in str(refusal.value)
