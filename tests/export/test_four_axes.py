"""Sparse layers with four axes, against spconv's and against sums over the neighbours."""

import itertools

import pytest
import torch

import trtconv
import trtconv_torch
from tests.support.kernels import assert_close
from trtconv.runtime.loading import load_runnable
from trtconv_torch import minkowski as ME

GRID = [5, 4, 6, 3]


def frame(share=0.3, dtype=torch.float32):
    sites = (torch.rand(2, *GRID) < share).nonzero().int().contiguous()
    return {"features": torch.randn(len(sites), 3, dtype=dtype), "sites": sites}


@torch.no_grad()
def test_spconvs_layers_give_what_spconv_gives():
    spconv = pytest.importorskip("spconv.pytorch")
    net = spconv.SparseSequential(
        spconv.SubMConv4d(3, 4, 3, bias=False),
        spconv.SparseConv4d(4, 4, (3, 2, 3, 1), (2, 2, 1, 1), (1, 0, 1, 0), bias=False, indice_key="down"),
        spconv.SparseInverseConv4d(4, 2, (3, 2, 3, 1), "down", bias=False),
    )
    (features, sites), threads = frame().values(), torch.get_num_threads()
    torch.set_num_threads(1)  # On more, spconv gets rows wrong.
    try:
        want = net(spconv.SparseConvTensor(features, sites, GRID, 2)).dense()
    finally:
        torch.set_num_threads(threads)
    with trtconv_torch.accelerate(net):
        assert_close(net(spconv.SparseConvTensor(features, sites, GRID, 2)).dense(), want, 1e-5)


def cube(sizes):
    """MinkowskiEngine's order, with the first axis fastest."""
    return [
        step[::-1]
        for step in itertools.product(*(range(-(n // 2) * (n % 2), n - n // 2 * (n % 2)) for n in sizes[::-1]))
    ]


CROSS = [(0,) * 4, *(tuple(way * (axis == own) for axis in range(4)) for own in range(4) for way in (1, -1))]


@pytest.mark.parametrize(
    ("size", "stride", "region", "steps"),
    [
        (3, 1, "HYPER_CUBE", cube([3] * 4)),
        ([2, 2, 2, 1], [2, 2, 2, 1], "HYPER_CUBE", cube([2, 2, 2, 1])),
        (3, [1, 2, 1, 2], "HYPER_CROSS", CROSS),
    ],
)
def test_minkowskis_kernels_and_their_gradients_sum_over_the_neighbours(size, stride, region, steps, device):
    kernel = ME.KernelGenerator(size, stride, region_type=ME.RegionType[region], dimension=4)
    features, sites = (x.to(device) for x in frame().values())
    x = ME.SparseTensor(features.requires_grad_(), sites - torch.tensor([0, 2, 2, 2, 2], dtype=torch.int32).to(device))
    layer = ME.MinkowskiConvolution(3, 5, kernel_generator=kernel, dimension=4).to(device)
    y, pooled = layer(x), ME.MinkowskiAvgPooling(kernel_generator=kernel, dimension=4)(x)
    reads = torch.stack([(x.C - y.C[:, None] == sites.new_tensor([0, *step])).all(2) for step in steps]).float()
    wanted = (reads @ x.F @ layer.kernel).sum(0), reads.sum(0) @ x.F / reads.sum((0, 2)).clamp(min=1)[:, None]
    for got, want, varied in zip((y.F, pooled.F), wanted, ([features, layer.kernel], [features]), strict=True):
        assert_close(got, want, 1e-5)
        gradients = (torch.autograd.grad(each.square().sum(), varied, retain_graph=True) for each in (got, want))
        for ours, theirs in zip(*gradients, strict=True):
            assert_close(ours, theirs, 1e-5)


class SpaceTime(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = ME.MinkowskiConvolution(3, 8, [2, 2, 2, 1], [2, 2, 2, 1], dimension=4)
        self.mix = ME.MinkowskiConvolution(8, 8, 3, dimension=4)
        self.up = ME.MinkowskiConvolutionTranspose(8, 2, [2, 2, 2, 1], [2, 2, 2, 1], dimension=4)

    def forward(self, features, sites):
        return self.up(self.mix(self.down(ME.SparseTensor(features, sites)))).dense([2, 2, *GRID])[0]


@torch.no_grad()
def test_it_exports_and_builds(tmp_path):
    model, path, inputs = SpaceTime(), tmp_path / "m.onnx", frame(0.6)
    trtconv_torch.export(model, frame(), path, dict.fromkeys(inputs, (0,)), check=False, example=False)
    assert_close(load_runnable(path)(inputs)["output"], model(**inputs), 1e-5)
    shapes = {name: [(rows, x.shape[1]) for rows in (1, 99, 200_000)] for name, x in inputs.items()}
    trtconv.build(path, tmp_path / "m.engine", "fp16", shapes, progress=False)
