"""The stand-in for MinkowskiEngine, held against dense convolutions and against MinkowskiEngine's stored results."""

import collections
import importlib
import pickle
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import trtconv
import trtconv_torch
from tests.support.kernels import assert_close
from tests.support.minkowski import STORED, in_order, points, results
from trtconv.building import backend
from trtconv.runtime.loading import load_runnable
from trtconv_torch import minkowski as ME

SIDE = 48  # Of the dense grid, whose centre is the origin.


@pytest.fixture(autouse=True)
def _installed():
    ME.install(force=True)
    yield
    for name in [name for name in sys.modules if name.startswith("MinkowskiEngine")]:
        del sys.modules[name]


def sparse(seed, sizes, extent=6, rank=3, channels=2):
    return ME.SparseTensor(*points(seed, sizes, extent, rank, channels))


def test_it_gives_minkowski_engines_results():
    with torch.no_grad():
        found, stored = results(importlib.import_module("MinkowskiEngine")), np.load(STORED)
    assert found.keys() == stored.keys()
    for name, want in stored.items():
        np.testing.assert_allclose(found[name], want, 1e-5, 1e-5, err_msg=name)


def cells_of(x):
    return x.C[:, 0].long(), slice(None), *(x.C[:, 1:].long() + SIDE // 2).T


def grid_of(x):
    grid = torch.zeros(2, x.shape[1], *[SIDE] * x.D, dtype=x.dtype)
    grid[cells_of(x)] = x.F
    return grid


@pytest.mark.parametrize("kind", ["Convolution", "ConvolutionTranspose", "GenerativeConvolutionTranspose"])
@pytest.mark.parametrize(
    ("size", "stride", "dilation"),
    [((3, 2, 1), (2, 1, 3), (1, 2, 1)), ((4, 5), (2, 3), (2, 1)), ((1, 1), (2, 1), (1, 1))],
)
def test_convolutions_are_dense_ones_at_their_sites(kind, size, stride, dilation):
    rank, transposed = len(size), kind != "Convolution"
    fine = ME.MinkowskiSumPooling(2, 2, dimension=rank)(sparse(1, [60, 30], 14, rank).double())
    x = ME.MinkowskiSumPooling(stride, stride, dimension=rank)(fine) if transposed else fine
    layer = getattr(ME, f"Minkowski{kind}")(2, 3, size, stride, dilation, bias=True, dimension=rank).double()
    y = layer(x)
    weight = layer.kernel.reshape(*size[::-1], 2, 3).permute(*reversed(range(rank + 2)))
    steps = [2 * step for step in dilation]
    before = [taps // 2 * step * (taps % 2) for taps, step in zip(size, steps, strict=True)]
    pads = [pad for taps, step, low in zip(size, steps, before, strict=True) for pad in ((taps - 1) * step - low, low)]
    if transposed:
        want = getattr(functional, f"conv_transpose{rank}d")(grid_of(x), weight.transpose(0, 1), dilation=steps)
        want = functional.pad(want, [-pad for pad in pads[::-1]])
    else:
        want = getattr(functional, f"conv{rank}d")(functional.pad(grid_of(x), pads[::-1]), weight, dilation=steps)
    assert_close(y.F, want[cells_of(y)] + layer.bias, 1e-12)
    unit = torch.tensor([1, *(2 * step for step in stride)])
    sites = {
        "Convolution": (x.C // unit * unit).unique(dim=0),
        "ConvolutionTranspose": fine.C,
        "GenerativeConvolutionTranspose": want[:, 0].nonzero() - torch.tensor([0] + [SIDE // 2] * rank),
    }
    assert sorted(y.C.tolist()) == sorted(sites[kind].tolist())
    gradients = [torch.autograd.grad(part.sum(), layer.kernel)[0] for part in (y.F, want[cells_of(y)])]
    assert_close(*gradients, 1e-12)


class UNet(ME.MinkowskiNetwork):
    def __init__(self):
        from MinkowskiEngine.modules.resnet_block import BasicBlock

        super().__init__(3)
        self.stem, self.norm = ME.MinkowskiConvolution(2, 8, 3, dimension=3), ME.MinkowskiBatchNorm(8)
        self.down, self.block = ME.MinkowskiConvolution(8, 8, 2, 2, dimension=3), BasicBlock(8, 8, dimension=3)
        self.up = ME.MinkowskiConvolutionTranspose(8, 4, kernel_size=2, stride=2, dimension=3)
        self.final = ME.MinkowskiConvolution(12, 5, kernel_size=1, bias=True, dimension=3)
        ME.utils.kaiming_normal_(self.stem.kernel, mode="fan_out", nonlinearity="relu")
        self.norm.bn.running_mean.normal_()

    def forward(self, x):
        import MinkowskiEngine.MinkowskiFunctional as MEF

        skip = MEF.relu(self.norm(self.stem(x)))
        y = self.final(ME.cat(self.up(self.block(self.down(skip))), skip))
        unit = functional.normalize(y.F)
        return ME.SparseTensor(unit, coordinate_map_key=y.coordinate_map_key, coordinate_manager=y.coordinate_manager)


class Completion(nn.Module):
    """From points, with a gate for each frame, new sites that it prunes, a union, and a vector for each frame."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(ME.MinkowskiConvolution(2, 8, 3, 2, dimension=3), ME.MinkowskiInstanceNorm(8))
        self.gate = nn.Sequential(ME.MinkowskiGlobalPooling(), ME.MinkowskiLinear(8, 8), ME.MinkowskiSigmoid())
        self.up = ME.MinkowskiGenerativeConvolutionTranspose(8, 2, 2, 2, dimension=3)
        self.times, self.prune = ME.MinkowskiBroadcastMultiplication(), ME.MinkowskiPruning()
        self.pool = ME.MinkowskiGlobalMaxPooling()

    def forward(self, features, coordinates):
        field = ME.TensorField(features, coordinates)
        x = field.sparse()
        coarse = self.down(x)
        grown = self.up(self.times(coarse, self.gate(coarse)))
        joined = x + self.prune(grown, grown.F[:, 0] > 0.01)
        return {"sites": joined, "frames": self.pool(joined).F, "points": coarse.slice(field).F}


def builds(path, names):
    if backend.installed_modules():
        shapes = {name: [(rows, width) for rows in (1, 100, 1000)] for name, width in zip(names, (2, 4), strict=True)}
        trtconv.build(path, path.with_suffix(".engine"), "fp16", shapes)


def test_a_unet_exports_and_builds(tmp_path):
    model, names = UNet().eval().requires_grad_(False), ["x_features", "x_indices"]
    assert {"stem.kernel", "norm.bn.running_var", "block.norm2.bn.weight", "final.bias"} < model.state_dict().keys()
    assert (model.final.kernel.shape, model.final.bias.shape, model.up.kernel.shape) == ((12, 5), (1, 5), (8, 8, 4))
    trtconv_torch.export(model, (sparse(0, [50]),), tmp_path / "m.onnx", {name: [0] for name in names})
    nodes = [node for node in onnx.load(tmp_path / "m.onnx").graph.node if not node.name.startswith("shape limit")]
    types = collections.Counter(node.op_type for node in nodes)
    assert (types["TrtconvSparseConv"], types["BatchNormalization"], types["Relu"], types["Add"]) == (6, 0, 0, 0)
    run = load_runnable(tmp_path / "m.onnx")
    for features, coordinates in (points(1, [300, 100], 9), points(2, [1])):
        want = pickle.loads(pickle.dumps(model))(ME.SparseTensor(features, coordinates))
        found = run(x_features=features, x_indices=coordinates.floor().int())
        assert found["output_indices"].tolist() == want.C.tolist()
        assert_close(found["output_features"], want.F, 1e-5)
    builds(tmp_path / "m.onnx", names)


def test_frames_points_and_new_sites_export_for_any_batch(tmp_path):
    ME.install(max_batch_size=3)
    model, names = Completion().eval().requires_grad_(False), ["features", "coordinates"]
    trtconv_torch.export(model, points(0, [30, 20]), tmp_path / "m.onnx", {name: [0] for name in names})
    run = load_runnable(tmp_path / "m.onnx")
    for cloud in (points(1, [90, 1, 40], 9), points(2, [60], 20)):
        found, want = run(dict(zip(names, cloud, strict=True))), model(*cloud)
        joined = in_order(found["sites_features"], found["sites_indices"])
        np.testing.assert_allclose(joined, in_order(want["sites"].F, want["sites"].C), atol=1e-5)
        for name in ("frames", "points"):
            assert_close(found[name], want[name], 1e-5)
    with pytest.raises(trtconv.Error, match="frame 3"):
        run(dict(zip(names, points(3, [5] * 4), strict=True)))
    builds(tmp_path / "m.onnx", names)


def test_slicing_a_coarse_tensor_gives_each_point_its_own_cell():
    field = ME.TensorField(*points(0, [40, 20], 12))
    coarse = ME.MinkowskiMaxPooling(4, 4, dimension=3)(field.sparse())
    own = ME.SparseTensor(coarse.C.float(), None, 1, coarse.coordinate_map_key, coarse.coordinate_manager)
    assert torch.equal(own.slice(field).F[:, 1:], (field.C[:, 1:] / 4).floor() * 4)


def test_dense_and_the_rows_of_each_frame():
    x = ME.MinkowskiSumPooling(2, 2, dimension=3)(sparse(0, [40, 20]))
    dense, _, stride = x.dense(torch.Size([2, 2, 24, 24, 24]), torch.IntTensor([-SIDE // 2] * 3))
    assert torch.equal(dense, grid_of(x)[..., ::2, ::2, ::2]) and stride.tolist() == [2, 2, 2]
    coordinates, features = x.decomposed_coordinates_and_features
    assert torch.equal(torch.cat(features), x.F) and torch.equal(coordinates[1], x.coordinates_at(1))


def test_an_empty_cloud():
    model = nn.Sequential(UNet().eval(), ME.MinkowskiInstanceNorm(5), ME.MinkowskiGlobalMaxPooling())
    assert model(sparse(0, [0])).shape == (0, 5)


def test_a_cell_with_two_labels_gets_the_label_to_ignore():
    cloud, labels = np.array([[0.1, 0], [0.2, 0], [5, 5], [-1, 0], [5, 5], [-0.5, 0]]), np.int32([1, 1, 2, 3, 7, 3])
    cells, kept = ME.utils.sparse_quantize(cloud, labels=labels, ignore_label=255)
    assert (cells.tolist(), kept.tolist()) == ([[0, 0], [5, 5], [-1, 0]], [1, 255, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ME.MinkowskiInterpolation, "lacks 'MinkowskiInterpolation'"),
        (lambda: ME.TensorField(*points(0, [3])).splat(), "lacks 'splat'"),
        (lambda: ME.MinkowskiConvolution(2, 2, 3, dimension=5), "only 2, 3 and 4"),
        (lambda: ME.MinkowskiConvolution(2, 2, 3, expand_coordinates=True, dimension=3), "expand_coordinates"),
        (lambda: ME.KernelGenerator(3, region_type=ME.RegionType.CUSTOM, dimension=3), "CUSTOM"),
        (lambda: ME.MinkowskiConvolution(2, 2, 3, dimension=2)(sparse(0, [3])), "with 2 spatial axes"),
        (lambda: ME.MinkowskiConvolutionTranspose(2, 2, 2, 2, dimension=3)(sparse(0, [3])), "cannot refine"),
        (lambda: ME.cat(sparse(0, [3]), sparse(1, [3])), "different sites"),
        (lambda: sparse(0, [3]) + sparse(1, [3]), "one coordinate_manager"),
        (lambda: ME.SparseTensor(torch.ones(2, 2), points(0, [3])[1]), "2 rows of features for 3"),
        (lambda: sparse(0, [30]).dense(), "outside its grid"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(trtconv.Error, match=message):
        call()


def test_an_installation_is_shadowed_only_on_request(tmp_path, monkeypatch):
    (tmp_path / "MinkowskiEngine.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["MinkowskiEngine"]
    with pytest.raises(trtconv.Error, match="force=True"):
        ME.install()
    ME.install(force=True)
    import MinkowskiEngine.MinkowskiOps as operators
    from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling

    assert (operators.cat, MinkowskiAvgPooling) == (ME.cat, ME.MinkowskiAvgPooling)
