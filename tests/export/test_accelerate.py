"""Other libraries' layers on our operators, with gradients, and without their extensions."""

import copy

import pytest
import torch
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from samples.demo import relative_error
from tests.support import libraries, mmcv_extension
from tests.support.outside import cloud
from trtconv_torch import accelerate


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.name())
        return function(*args, **(kwargs or {}))


def step(model, run):
    model.zero_grad()
    output = run()
    output.square().sum().backward()
    return [output, *(parameter.grad.clone() for parameter in model.parameters())]


def assert_accelerated(model, run, want, operator):
    keys = list(model.state_dict())
    with accelerate(model):
        with Seen() as seen, torch.no_grad():
            run()
        assert f"trtconv::{operator}" in seen.names and list(model.state_dict()) == keys
        assert max(map(relative_error, step(model, run), want)) < 2e-3


def test_torchvision(device):
    layer, inputs = (
        torchvision.ops.DeformConv2d(4, 6, 3).to(device),
        [torch.randn(shape, device=device) for shape in ((2, 4, 5, 7), (2, 18, 3, 5))],
    )
    assert_accelerated(layer, lambda: layer(*inputs), step(layer, lambda: layer(*inputs)), "deform_conv")
    with Seen() as seen:
        layer(*inputs)
    assert "torchvision::deform_conv2d" in seen.names


def test_a_layer_whose_extension_is_missing(device):
    layer, x = libraries.DCN(4, 6).to(device), torch.randn(2, 4, 5, 7, device=device)
    assert_accelerated(layer, lambda: layer(x), step(layer, lambda: layer.by_torchvision(x)), "deform_conv")
    with pytest.raises(NotImplementedError):
        layer(x)


def test_mmcv_which_binds_its_functions_on_import():
    mmcv_extension.install()
    layer, x = pytest.importorskip("mmcv.ops").DeformConv2dPack(4, 6, 3, padding=1), torch.randn(2, 4, 5, 7)
    nn.init.normal_(layer.conv_offset.weight, std=0.2)
    want = step(layer, lambda: torchvision.ops.deform_conv2d(x, layer.conv_offset(x), layer.weight, padding=1))
    assert_accelerated(layer, lambda: layer(x), want, "deform_conv")


def test_attention_that_is_written_in_pytorch():
    mmcv_extension.install()
    layer = pytest.importorskip("mmcv.ops").MultiScaleDeformableAttention(16, 2, 2, 3, dropout=0.0)
    nn.init.normal_(layer.attention_weights.weight)
    x, levels = (
        torch.randn(26, 2, 16),
        dict(spatial_shapes=torch.tensor([[4, 5], [2, 3]]), level_start_index=torch.tensor([0, 20])),
    )
    reference = torch.rand(2, 26, 2, 2)
    run = lambda: layer(x, reference_points=reference, **levels)
    assert_accelerated(layer, run, step(layer, run), "deform_attention")


def test_spconv():
    spconv, rows = pytest.importorskip("spconv.pytorch"), cloud([40, 30], [6, 6, 6], 4, torch.float32)
    model = spconv.SparseSequential(spconv.SparseConv3d(4, 6, 3, 2, 1, bias=False))
    twin = copy.deepcopy(model)
    dense = torch.zeros(2, 6, 6, 6, 4).index_put(tuple(rows[1].long().T), rows[0]).movedim(-1, 1)
    want = step(twin, lambda: torch.conv3d(dense, twin[0].weight.movedim(-1, 1), None, 2, 1))
    assert_accelerated(model, lambda: model(spconv.SparseConvTensor(*rows, [6, 6, 6], 2)).dense(), want, "sparse_conv")
