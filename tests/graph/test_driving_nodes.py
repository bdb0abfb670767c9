"""The nodes of Autoware, DL4AGX and BEVFormer_tensorrt, held against PyTorch and torchvision."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

import trtconv
from tests.support.lifting import pooled
from tests.support.outside import cloud, filled
from tests.support.row_programs import Graph, counted
from tests.support.sparse_models import poisoned_padding  # noqa: F401
from trtconv.graph import nodes
from trtconv.operators.cameras import BEV_POOL
from trtconv.runtime.cpu import CpuModel
from trtconv.runtime.loading import load_runnable

GRID = [6, 9, 7]
STRIDED = dict(stride=[2, 2, 1], padding=[1, 0, 1], dilation=[1, 1, 2])


def results(g, tmp_path, outputs, dynamic=(), **feeds):
    """From the portable file and from what an engine gets, which is also built. Rows are open where `dynamic` says."""
    feeds, path = {name: np.asarray(array) for name, array in feeds.items()}, tmp_path / "m.onnx"
    ports = {
        name: (onnx.helper.np_dtype_to_tensor_dtype(x.dtype), ["rows", *x.shape[1:]] if name in dynamic else x.shape)
        for name, x in feeds.items()
    }
    g.save(path, ports, outputs)
    profiles = {name: tuple((rows, *feeds[name].shape[1:]) for rows in (1, 50, 5000)) for name in dynamic}
    trtconv.build(path, tmp_path / "m.engine", "fp16", profiles, progress=False)
    for runnable in (load_runnable(path), CpuModel(counted(path, profiles=profiles))):
        yield [torch.tensor(array) for array in runnable(feeds).values()][: len(outputs)]


def assert_gives(found, *wanted):
    for outputs in found:
        for got, want in zip(outputs, wanted, strict=True):
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_dtype=False)


def layer(g, kind, features, sites, grid, weight, subm=0, transpose=0, **window):
    window = dict(stride=[1] * 3, padding=[0] * 3, dilation=[1] * 3, out_padding=[0] * 3) | window
    options = dict(window, batch_size=2, spatial_shape=grid, ksize=weight.shape[1:-1], subm=subm, transpose=transpose)
    finder, outputs = {"ImplicitGemm": ("GetIndicePairsImplicitGemm", 5), "IndiceConv": ("GetIndicePairs", 4)}[kind]
    made, *tables = g(finder, sites, outputs=outputs, domain="autoware", **options)
    return g(kind, features, weight.numpy(), *tables[:3], domain="autoware", is_subm=subm), made, tables[-1]


def test_autoware_s_sparse_layers_are_dense_convolutions(tmp_path):
    g, (features, sites) = Graph(17), cloud([40, 25], GRID, 4, torch.float32)
    same, down, up = (torch.randn(shape) / 4 for shape in ((6, 3, 1, 3, 4), (8, 3, 2, 3, 6), (3, 2, 3, 1, 8)))
    dense, mask = (filled(rows, sites, GRID, 2).float() for rows in (features, torch.ones(len(sites), 1)))
    dense = functional.conv3d(dense, same.movedim(-1, 1), padding=(2, 0, 1), dilation=(2, 1, 1)).relu() * mask
    dense = functional.conv3d(dense, down.movedim(-1, 1), **STRIDED)
    mask = functional.conv3d(mask, torch.ones(1, 1, 3, 2, 3), **STRIDED) > 0
    wide = functional.conv_transpose3d(dense, up.permute(4, 0, 1, 2, 3), stride=2, padding=(0, 1, 0), output_padding=1)

    x, fine, _ = layer(g, "ImplicitGemm", "features", "sites", GRID, same, subm=1, dilation=[2, 1, 1])
    x, coarse, count = layer(g, "IndiceConv", g("Relu", x), fine, GRID, down, **STRIDED)
    options = dict(transpose=1, stride=[2] * 3, padding=[0, 1, 0], out_padding=[1] * 3)
    y, finer, _ = layer(g, "ImplicitGemm", x, coarse, dense.shape[2:], up, **options)
    grids = [
        g("ScatterND", g.filled([2], *like.shape[2:], like.shape[1]), g("Cast", places, to=7), rows)
        for rows, places, like in ((x, coarse, dense), (y, finer, wide))
    ]
    found = results(g, tmp_path, [*grids, count], ("features", "sites"), features=features, sites=sites)
    assert_gives(found, dense.movedim(1, -1), wide.movedim(1, -1), mask.sum())


def test_a_table_of_spconv_s_kernels_is_refused_where_another_node_reads_it(tmp_path):
    g = Graph(17)
    layer(g, "ImplicitGemm", "features", "sites", GRID, torch.ones(4, 3, 3, 3, 4), subm=1)
    g.save(tmp_path / "m.onnx", {"features": (1, [9, 4]), "sites": (6, [9, 4])}, ["t0_2"])
    with pytest.raises(trtconv.Error, match=r"layer 'n0' \(GetIndicePairsImplicitGemm\).*only ImplicitGemm"):
        trtconv.convert(tmp_path / "m.onnx", tmp_path / "out.onnx")


def test_autoware_s_pooling_of_serialised_points(tmp_path):
    g, x, codes = Graph(17), torch.randn(70, 3), torch.randint(20, (70,)) << 40
    values, inverse, sizes, number = g("CustomUnique", "codes", outputs=4, domain="autoware")
    rows = g("Gather", "x", g("Argsort", inverse, domain="autoware"))
    starts, kinds = g("Concat", [0], g("CumSum", sizes, 0), axis=0), ("sum", "mean", "max", "min")
    reduced = [g("SegmentCSR", rows, starts, domain="autoware", reduce=kind) for kind in kinds]
    gaps = g("SegmentCSR", "x", [2, 5, 5, 9], domain="autoware", reduce="max")
    found, lengths = codes.unique(return_counts=True)
    want = [torch.segment_reduce(x[codes.argsort()], kind, lengths=lengths) for kind in kinds]
    want += [torch.stack([x[2:5].amax(0), torch.zeros(3), x[5:9].amax(0)]), found, torch.tensor([len(found)])]
    assert_gives(results(g, tmp_path, [*reduced, gaps, values, number], ("x", "codes"), x=x, codes=codes), *want)


def test_pooling_into_the_bird_s_eye_view(tmp_path):
    g, depth, features = Graph(13), torch.rand(2, 3, 4, 5), torch.randn(2, 4, 5, 6)
    of_depth, of_features, ranks = (
        torch.randint(120, (50,)),
        torch.randint(40, (50,)),
        torch.randint(24, (50,)).sort()[0],
    )
    lengths = ranks.unique(return_counts=True)[1]
    starts, rows = lengths.cumsum(0) - lengths, depth.flatten()[of_depth, None] * features.flatten(0, 2)[of_features]
    want = torch.zeros(24, 6).index_add(0, ranks, rows)
    cells = torch.stack(torch.unravel_index(ranks, (2, 2, 2, 3)), 1)[:, [2, 3, 1, 0]].int()
    sizes = dict(batch_size=2, dimension=2, height=2, width=3)
    tables = [table.int().numpy() for table in (of_depth, of_features, ranks, starts, lengths)]
    grid = dict(out_height=4, out_width=6)
    outputs = [
        g("QuickCumsumCuda", "rows", "cells", "lengths", "starts", domain="autoware", **sizes),
        g("BEVPoolV2TRT", "depth", "features", *tables[:3], "starts", "lengths", domain="other", **grid),
        g("bev_pool_v2", "depth", "features", *tables, domain="mmdeploy", **grid),
    ]
    feeds = dict(rows=rows, cells=cells, lengths=lengths.int(), starts=starts.int(), depth=depth, features=features)
    assert_gives(results(g, tmp_path, outputs, **feeds), want.view(2, 2, 2, 3, 6), *[want.view(1, 4, 6, 6)] * 2)
    poolings = nodes.our_nodes(pooled(tmp_path / "m.onnx")[0], BEV_POOL)
    assert [nodes.own_attributes(node)["is_sorted"] for node, _ in poolings] == [0, 1]


def test_the_small_plugins_of_bevformer_and_vad(tmp_path):
    g, image, matrices, rows = Graph(13), torch.randn(3, 9, 12), torch.randn(2, 3, 4, 4), torch.randn(2, 7, 3)
    matrices[0, 0] = torch.eye(4)[[2, 0, 3, 1]]  # Without pivoting it divides by zero.
    flags, invalid = torch.tensor([[0, 1, 0, 0, 1, 0, 0], [1, 1, 0, 1, 1, 1, 1]], dtype=torch.int32), torch.randn(3)
    volume, grid = torch.randn(1, 2, 3, 4, 5), torch.rand(1, 2, 2, 3, 3) * 2 - 1
    theirs = dict(domain="custom_op")
    outputs = [
        *(g("RotatePlugin", "image", "angle", [4.0, 5.5], interpolation=mode, **theirs) for mode in (0, 1)),
        g("QKVTRT", "rows", *(each.numpy() for each in image[1:].view(2, 2, -1, 3)), **theirs),
        g("InverseTRT", "matrices", **theirs),
        g("SelectAndPadPlugin", "rows", "flags", invalid.numpy(), P=4, **theirs),
        g(
            "GridSamplePlugin",
            "volume",
            grid.movedim(-1, 1).numpy() * 10,
            mode=0,
            padding_mode=0,
            align_corners=1,
            **theirs,
        ),
    ]
    feeds = dict(image=image, angle=torch.tensor(31.0), matrices=matrices, rows=rows, flags=flags, volume=volume)
    assert_gives(
        results(g, tmp_path, outputs, **feeds),
        *(rotate(image, 31, mode, center=[4, 5.5]) for mode in (InterpolationMode.BILINEAR, InterpolationMode.NEAREST)),
        functional.scaled_dot_product_attention(rows, *image[1:].view(2, 2, -1, 3)),
        matrices.inverse(),
        torch.stack(
            [torch.cat([each[kept.bool()], invalid.expand(4, 3)])[:4] for each, kept in zip(rows, flags, strict=True)]
        ),
        functional.grid_sample(volume, grid, align_corners=True),
    )
