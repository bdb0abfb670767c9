"""Models written with spconv export unchanged."""

import collections
import math

import onnx
import pytest
import torch
from torch import nn

import trtconv
import trtconv_torch
from tests.support.kernels import assert_close
from tests.support.outside import cloud, filled
from trtconv.runtime.loading import load_runnable

SHAPE = [12, 14, 13]


def test_a_unet_of_spconv_2(tmp_path):
    spconv = pytest.importorskip("spconv.pytorch")
    torch.set_num_threads(1)  # On more, spconv gets a few rows wrong at random.

    def block(layer, channels):
        norm = nn.BatchNorm1d(channels)
        norm.running_mean.normal_(std=0.1)
        return spconv.SparseSequential(layer, norm, nn.ReLU())

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = block(spconv.SubMConv3d(4, 8, 3, bias=False, indice_key="s"), 8)
            self.same = spconv.SubMConv3d(8, 8, 3, bias=False)
            self.down = block(spconv.SparseConv3d(8, 12, 3, 2, 1, bias=False, indice_key="d"), 12)
            self.up = block(spconv.SparseInverseConv3d(12, 8, 3, "d", bias=False), 8)
            self.mix, self.pool = spconv.SubMConv3d(16, 6, 1, bias=False), spconv.SparseMaxPool3d(2, 2)

        def forward(self, features, indices):
            x = self.stem(spconv.SparseConvTensor(features, indices, SHAPE, 2))
            x = x.replace_feature(torch.relu(self.same(x).features + x.features))
            coarse = self.down(x)
            joined = self.mix(x.replace_feature(torch.cat([self.up(coarse).features, x.features], 1)))
            return {"points": joined, "coarse": coarse, "grid": self.pool(x).dense()}

    model = UNet().eval()
    trtconv_torch.export(
        model, cloud([300, 200], SHAPE, 4, torch.float32), tmp_path / "m.onnx", {"features": [0], "indices": [0]}
    )
    types = collections.Counter(node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node)
    assert (types["TrtconvSparseMap"], types["BatchNormalization"], types["Relu"], types["Add"]) == (5, 0, 0, 0)
    features, indices = cloud([700, 100], SHAPE, 4, torch.float32)
    found, want = load_runnable(tmp_path / "m.onnx")(features=features, indices=indices), model(features, indices)
    assert_close(found["points_features"], want["points"].features, 1e-5)
    assert_close(found["grid"], want["grid"], 1e-5)
    coarse = filled(
        *(torch.tensor(found[f"coarse_{part}"]) for part in ("features", "indices")), want["coarse"].spatial_shape, 2
    )
    assert_close(coarse, want["coarse"].dense(), 1e-5)


class SparseConvTensor:
    """With the names of spconv 1 as mmcv has it. Nothing here can compute."""

    def __init__(self, features, indices, spatial_shape, batch_size):
        self.features, self.indices, self.spatial_shape, self.batch_size, self.indice_dict = (
            features,
            indices,
            spatial_shape,
            batch_size,
            {},
        )


class SparseConvolution(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride=1, subm=False, indice_key=None):
        super().__init__()
        self.in_channels, self.out_channels, self.kernel_size, self.stride = inputs, outputs, kernel, [stride] * 3
        self.padding, self.dilation, self.subm, self.indice_key = [0] * 3, [1] * 3, subm, indice_key
        self.conv1x1, self.transposed, self.inverse, self.bias = math.prod(kernel) == 1, False, False, None
        self.weight = nn.Parameter(torch.randn(*kernel, inputs, outputs))


class Dense(nn.Sequential):
    def forward(self, x):
        return super().forward(x).dense()


def test_spconv_1_with_a_sparse_tensor_as_the_input(tmp_path):
    model = Dense(SparseConvolution(4, 6, [1, 1, 1], subm=True), SparseConvolution(6, 5, [3, 2, 3], 2))
    features, indices = cloud([900], SHAPE, 4, torch.float32)
    trtconv_torch.export(model, (SparseConvTensor(features, indices, SHAPE, 1),), tmp_path / "m.onnx")
    want = filled(features, indices, SHAPE, 1)
    for layer in model:
        want = torch.conv3d(want, layer.weight.double().permute(4, 3, 0, 1, 2), stride=layer.stride)
    assert_close(load_runnable(tmp_path / "m.onnx")(x_features=features, x_indices=indices)["output"], want, 1e-5)


def test_a_key_reused_for_another_kernel_names_both_layers(tmp_path):
    model = Dense(*(SparseConvolution(4, 4, [size] * 3, subm=True, indice_key="k") for size in (3, 5)))
    with pytest.raises(trtconv.Error, match="layers '0' and '1' share the indice_key 'k'"):
        trtconv_torch.export(
            model, (SparseConvTensor(*cloud([9], SHAPE, 4, torch.float32), SHAPE, 1),), tmp_path / "m.onnx"
        )
