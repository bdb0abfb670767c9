"""Common lines of vision models keep every axis dynamic, and need no layer that a TensorRT lacks."""

import pytest
import torch
from torch.nn import functional

import trtconv
from tests.export.programs import Program
from tests.support import zoo
from tests.support.graphs import assert_same, onnx_runtime
from trtconv_torch import export

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x.float()


def masks(x):
    rows, every = x.sum(3) > 0, slice(None)
    return (
        assigned(x, x > 0, -2),
        assigned(x, rows, x[0, 0, 0]),
        assigned(x, (every, x[0, :, 0, 0] > 0), x.mean()),
        assigned(x, (..., x[0, 0, :, 0] > 0, 0), 3.0),
        assigned(x, (0, slice(1, None), None, rows[0, 0]), x[0, 1, 0]),
        assigned(x > 0, torch.where(rows), False),
        assigned(x, x.relu().nonzero(as_tuple=True), 1.0),
        (x > 0).masked_fill(rows[..., None], True),
    )


def stale_masks(x):
    mask, view = x > 0, (y := x.clone())[:, 1:]
    listed = torch.where(mask)
    mask.logical_not_()
    y[listed] = 0
    view[mask[:, :-1]] = 5
    return y


def grids(x):
    height, width = x.shape[2:]
    plane, space = x.mean((2, 3))[:, :3, None] * torch.arange(1.0, 5), x[:, :, None]
    return (
        x + torch.linspace(-1, 1, width),
        torch.linspace(-1 + 1 / height, 1 - 1 / height, height),
        torch.linspace(0.5, width - 0.5, 4),
        functional.affine_grid(plane[:, :2, :3], x.size(), False),
        functional.affine_grid(plane[:, :2, :3], (len(x), 1, height + 1, 3), True),
        functional.affine_grid(plane.sin(), space.size(), False),
    )


def members(x):
    return [torch.isin((x * 3).long(), torch.tensor([[1], [-2]]), invert=invert) for invert in (False, True)]


def picks(x):
    return x.take_along_dim(x.argmax(1, keepdim=True), 1), torch.take_along_dim(x, x[:1, :, :1].argsort(), dim=-1)


def patches(x):
    return functional.fold(functional.unfold(x, 3, padding=1, stride=2), x.shape[2:], 3, padding=1, stride=2)


@pytest.mark.parametrize("function", [masks, stale_masks, grids, members, picks, patches])
def test_it_matches_at_another_shape_and_builds(function, tmp_path):
    model, path = Program(lambda _, x: function(x)), tmp_path / "model.onnx"
    example, other = torch.randn(1, 4, 6, 8), torch.randn(3, 4, 9, 5)
    assert "NonZero" not in zoo.check(model, (example,), (other,), path, [0, 2, 3], 1e-6)
    assert zoo.builds(path, (1, 4, 2, 2), (1, 4, 6, 8), (3, 4, 16, 16))


def test_a_value_for_each_chosen_element_keeps_its_order(tmp_path):
    model = Program(lambda _, x: assigned(x, x > 0, x[x > 0].cumsum(0)))
    assert zoo.check(model, (torch.randn(3, 4),), (torch.randn(3, 4),), tmp_path / "model.onnx")["NonZero"]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_antialiased_resize_between_fixed_sizes_builds(mode, tmp_path):
    def forward(m, x):
        sizes = (5, 30), (23, 4), (2, 17), (22, 9)
        resized = [functional.interpolate(x, size, mode=mode, antialias=True) for size in sizes]
        return *resized, x + functional.interpolate(m.positions, x.shape[2:], mode=mode, antialias=True)

    model, path = Program(forward, positions=torch.nn.Parameter(torch.randn(1, 3, 37, 37))), tmp_path / "model.onnx"
    example, other = torch.randn(1, 3, 23, 17), torch.randn(2, 3, 23, 17)
    zoo.check(model, (example,), (other,), path, [0])
    trtconv.convert(path, path.with_name("fp32.onnx"), precision="fp32")
    assert_same(onnx_runtime(path.with_name("fp32.onnx"), {"x0": other.numpy()}), zoo.outputs(model, other))
    assert zoo.builds(path, example.shape, example.shape, other.shape)


@pytest.mark.parametrize("count", [lambda x: len(x[x > 0]), lambda x: x.nonzero().shape[0], lambda x: len(x.unique())])
def test_following_the_example_is_not_advised_for_a_size_that_depends_on_values(count, tmp_path):
    model = Program(lambda _, x: x + 1 if count(x) > 2 else x)
    with pytest.raises(trtconv.Error, match="a size that depends") as refusal:
        export(model, torch.randn(9), tmp_path / "model.onnx")
    assert "follow" not in str(refusal.value).splitlines()[-1]


@pytest.mark.parametrize("rows", [1, 2])
def test_the_indices_of_a_smaller_mask_reach_only_its_rows(rows, tmp_path):
    model, path = Program(lambda _, x: assigned(x, torch.where(x[:rows] > 0), 9.0)), tmp_path / "model.onnx"
    export(model, torch.randn(3, 8), path, input_names=["x"], check=False)
    other = torch.randn(3, 8).abs()
    assert_same(onnx_runtime(path, {"x": other.numpy()}), zoo.outputs(model, other))
