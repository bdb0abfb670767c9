"""The idioms of BEVFusion, Lift-Splat-Shoot, BEVDet, BEVFormer and Sparse4D, with their extensions missing."""

import copy
import itertools
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trtconv
from benchmarks.grid_attention import attention_by_grid
from tests.export.programs import Program
from tests.support import lifting
from tests.support.graphs import assert_same, ours
from trtconv.graph import nodes
from trtconv.operators.cameras import BEV_POOL
from trtconv.runtime.cpu import CpuModel
from trtconv_torch import export, ops
from trtconv_torch.recognisers import cameras

CAMERAS, BINS, HEIGHT, WIDTH, CHANNELS, SIDE = 2, 4, 3, 5, 6, 8
pooling_ext = mock.Mock(spec=[])


def runs_of(ranks):
    is_first = torch.ones(ranks.shape[0], dtype=torch.bool)
    is_first[1:] = ranks[1:] != ranks[:-1]
    starts = torch.where(is_first)[0]
    return starts.int(), (torch.cat([starts[1:], starts.new_full((1,), ranks.shape[0])]) - starts).int()


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, cells, ranks):
        starts, lengths = runs_of(ranks)
        return pooling_ext.bev_pool_forward(rows, cells.int(), lengths, starts, 1, 1, SIDE, SIDE)


class PoolV2(torch.autograd.Function):
    @staticmethod
    def forward(ctx, depth, features, bins, pixels, ranks):
        (starts, lengths), out = runs_of(ranks), features.new_zeros(1, 1, SIDE, SIDE, CHANNELS)
        pooling_ext.bev_pool_v2_forward(depth, features, out, bins.int(), pixels.int(), ranks.int(), lengths, starts)
        return out


def by_index_add(rows, cells, ranks, **_):
    return rows.new_zeros(SIDE * SIDE, CHANNELS).index_add_(0, ranks, rows)


def by_cumsum(rows, cells, ranks, **_):
    is_last = torch.ones(rows.shape[0], dtype=torch.bool)
    is_last[:-1] = ranks[1:] != ranks[:-1]
    sums, cells, grid = rows.cumsum(0)[is_last], cells[is_last], torch.zeros(1, CHANNELS, SIDE, SIDE)
    grid[cells[:, 3], :, cells[:, 0], cells[:, 1]] = torch.cat((sums[:1], sums[1:] - sums[:-1]))
    return grid.movedim(1, -1)


def by_pool_v2(depth, features, points, ranks, **_):
    pixels = points // (BINS * HEIGHT * WIDTH) * HEIGHT * WIDTH + points % (HEIGHT * WIDTH)
    return PoolV2.apply(depth, features.movedim(1, -1), points, pixels, ranks)


SPELLINGS = {
    "index_add": by_index_add,
    "scatter_add": lambda rows, ranks, **_: (
        rows.new_zeros(1, CHANNELS, SIDE * SIDE).scatter_add_(2, ranks.expand(1, CHANNELS, -1), rows.t()[None]).mT
    ),
    "index_put": lambda rows, cells, **_: rows.new_zeros(SIDE, SIDE, CHANNELS).index_put_(
        (cells[:, 0], cells[:, 1]), rows, accumulate=True
    ),
    "cumsum": by_cumsum,
    "ops": lambda rows, cells, **_: ops.bev_pool(rows, cells, 1, 1, SIDE, SIDE).movedim(1, -1),
    "extension": lambda rows, cells, ranks, **_: Pool.apply(rows, cells, ranks),
    "extension_v2": by_pool_v2,
}


class Fusion(nn.Module):
    """Points give the cameras a depth image, and the cameras' pixels are lifted into a grid around them."""

    def __init__(self, spelling, calibration=None):
        super().__init__()
        self.pool, self.calibration, self.head = SPELLINGS[spelling], calibration, nn.Conv2d(4, BINS + CHANNELS, 1)
        places = torch.cartesian_prod(*(torch.arange(1.0, size + 1) for size in (BINS, HEIGHT, WIDTH)))
        self.strides = torch.Tensor([HEIGHT, WIDTH])  # No buffer.
        self.register_buffer("frustum", torch.cat([places[:, 1:] * places[:, :1], places[:, :1]], 1))

    def forward(self, images, points, meta=None):
        if (torch.Tensor([images.shape[2:]]) % self.strides).sum() != 0 or int(self.strides[0]) != HEIGHT:
            raise ValueError("the images need padding")
        to_image = images.new_tensor(np.asarray((meta or self.calibration)["to_image"]))
        seen, distances = to_image @ copy.deepcopy(points).t(), torch.zeros(CAMERAS, 1, HEIGHT, WIDTH)
        at = (seen[:, :2] / seen[:, 2:].clamp(min=1e-5)).transpose(1, 2)
        on_image = (at >= 0).all(2) & (at[..., 0] < HEIGHT) & (at[..., 1] < WIDTH)
        for camera in range(CAMERAS):
            pixels = at[camera, on_image[camera]].long()
            distances[camera, 0, pixels[:, 0], pixels[:, 1]] = seen[camera, 2, on_image[camera]]

        depth, features = self.head(torch.cat([images, distances], 1)).split([BINS, CHANNELS], 1)
        depth = depth.softmax(1)
        rows = (depth.unsqueeze(1) * features.unsqueeze(2)).permute(0, 2, 3, 4, 1).reshape(-1, CHANNELS)
        places = (torch.inverse(to_image)[:, None] @ self.frustum[..., None]).reshape(-1, 3)
        cells = functional.pad((places[:, :2] + SIDE / 2).long(), (0, 2))
        kept = ((cells >= 0) & (cells < SIDE)).all(1)
        rows, cells, numbers = rows[kept], cells[kept], torch.arange(len(kept))[kept]
        order = (ranks := cells[:, 0] * SIDE + cells[:, 1]).argsort()
        listed = {"rows": rows[order], "cells": cells[order], "ranks": ranks[order], "points": numbers[order]}
        return self.pool(depth=depth, features=features, **listed).reshape(SIDE, SIDE, CHANNELS)


def calibration(seed):
    return {"to_image": np.float32(np.eye(3) * [3, 3, 1] + np.random.default_rng(seed).normal(size=(CAMERAS, 3, 3)))}


def fusion_case(spelling, is_input, in_ci=False):
    marks = () if in_ci else pytest.mark.slow
    return pytest.param(spelling, is_input, marks=marks, id=f"{spelling}-{'input' if is_input else 'fixed'}")


@pytest.mark.parametrize(
    ("spelling", "is_input"),
    [fusion_case(*each, each == ("cumsum", True)) for each in itertools.product(SPELLINGS, (False, True))],
)
def test_lifted_features_are_pooled_without_their_product(spelling, is_input, tmp_path):
    def frame(seed, count):
        return torch.randn(CAMERAS, 3, HEIGHT, WIDTH), torch.randn(count, 3), *[calibration(seed)][:is_input]

    model, path, names = Fusion(spelling, calibration(0)).eval(), tmp_path / "model.onnx", ["images", "points", "meta"]
    options = {"numpy_inputs": ["to_image"][:is_input], "example": False, "check": False}
    export(model, frame(0, 30), path, {"points": [0]}, names[: 2 + is_input], **options)
    as_engine, _ = lifting.pooled(path)
    ((layer, _),) = nodes.our_nodes(as_engine, BEV_POOL)
    assert nodes.own_attributes(layer)["is_sorted"] != is_input
    sizes = [value.shape for node in as_engine.graph for value in node.outputs if value.dtype.is_floating_point()]
    assert max(np.prod(list(x)) for x in sizes if x.is_static()) < CAMERAS * BINS * HEIGHT * WIDTH * CHANNELS
    model.pool = by_index_add
    for inputs in (frame(1, 2), frame(2, 90)):
        feeds = dict(zip(names, [*inputs[:2], *(inputs[2].values() if is_input else ())], strict=False))
        want = [model(*inputs).detach().numpy()]
        assert_same(ours(path, feeds)[:1], want)
        assert_same(list(CpuModel(as_engine)(feeds).values())[:1], want)
    trtconv.build(path, path.with_suffix(".engine"), "fp16", {"points": [(2, 3), (99, 3), (9999, 3)]})


def test_bev_pool_leaves_out_the_cells_outside_the_grid(device):
    rows, cells, want = torch.randn(90, 5), torch.randint(-1, 4, (90, 4)), torch.zeros(2, 5, 1, 3, 2)
    cells[0] = torch.tensor([2**32, 0, 0, 0])
    for row, (x, y, z, frame) in zip(rows, cells.tolist(), strict=True):
        if 0 <= x < 3 and 0 <= y < 2 and z == 0 and 0 <= frame < 2:
            want[frame, :, z, x, y] += row
    torch.testing.assert_close(ops.bev_pool(rows.to(device), cells.to(device), 2, 1, 3, 2).cpu(), want)


def test_bev_pool_v2_sums_each_interval_into_the_cell_of_its_first_point(device):
    depth, features, want = torch.rand(2, 3, 4), torch.randn(2, 4, 5), torch.zeros(6, 5)
    bins, pixels, cells = torch.randint(24, (20,)), torch.randint(8, (20,)), torch.arange(20) % 6
    starts, lengths = torch.tensor([9, 1, 5, 20, 4]), torch.tensor([11, 3, 2, 0, 0])
    for start, length in zip(starts[:3], lengths, strict=False):
        some = slice(start, start + length)
        want[cells[start]] = depth.flatten()[bins[some]] @ features.flatten(0, 1)[pixels[some]]
    given = [each.to(device) for each in (depth, features, bins, pixels, cells, starts, lengths)]
    got = ops.bev_pool_v2(*given[:5], (1, 2, 3, 5), *given[5:])
    torch.testing.assert_close(got.cpu(), want.t().view(1, 5, 2, 3))
    with pytest.raises(trtconv.Error, match="bev_pool_v2: intervals need both starts and lengths"):
        ops.bev_pool_v2(*given[:5], (1, 2, 3, 5), given[5])


def test_bevdet_s_points_land_in_z_y_and_x():
    grid = {"grid_lower_bound": [-1.0, 0, 2], "grid_interval": [0.5, 1, 2], "grid_size": [4.0, 3, 2]}
    layer = types.SimpleNamespace(collapse_z=True, **{name: torch.tensor(each) for name, each in grid.items()})
    places, depth, features = (
        6 * torch.rand(2, 2, 3, 4, 5, 3) - 1,
        torch.rand(2, 2, 3, 4, 5),
        torch.randn(2, 2, 6, 4, 5),
    )
    want = torch.zeros(2, 2, 6, 3, 4)
    for point in np.ndindex(depth.shape):
        x, y, z = map(int, (places[point] - layer.grid_lower_bound) / layer.grid_interval)
        if 0 <= x < 4 and 0 <= y < 3 and 0 <= z < 2:
            want[point[0], z, :, y, x] += depth[point] * features[point[0], point[1], :, point[3], point[4]]
    torch.testing.assert_close(cameras.lift_and_splat(layer, places, depth, features), want.flatten(1, 2))


def test_cross_attention_equals_that_of_each_camera_over_the_queries_that_it_sees():
    linear = {
        "value_proj": nn.Linear(4, 4),
        "sampling_offsets": nn.Linear(4, 32),
        "attention_weights": nn.Linear(4, 16),
    }
    inner = Program(None, **linear, num_heads=2, num_levels=2, num_points=4)
    layer, sizes = (
        types.SimpleNamespace(num_cams=3, deformable_attention=inner, output_proj=torch.sin),
        [(2, 3), (1, 2)],
    )
    query, value, points = torch.randn(2, 9, 4), torch.randn(3, 8, 2, 4), torch.rand(3, 2, 9, 2, 2)
    mask, want = torch.rand(3, 2, 9, 2) < 0.3, torch.zeros(2, 9, 4)
    offsets = inner.sampling_offsets(query + 1).view(2, 9, 2, 2, 4, 2) / torch.tensor(sizes).flip(1)[:, None]
    weights = inner.attention_weights(query + 1).view(2, 9, 2, 8).softmax(3)
    for camera in range(3):
        tokens, seen = inner.value_proj(value[camera]).transpose(0, 1).view(2, 8, 2, 2), mask[camera, 0].any(1)
        locations = (points[camera].repeat(1, 1, 2, 1)[:, :, None, None] + offsets).flatten(3, 4)
        want[:, seen] += attention_by_grid(tokens, sizes, locations[:, seen], weights[:, seen], [4, 4])
    levels = {"spatial_shapes": torch.tensor(sizes), "level_start_index": torch.tensor([0, 6])}
    rest = {"query_pos": torch.ones(4), "reference_points_cam": points, "bev_mask": mask}
    got = cameras.spatial_cross_attention(layer, query, value, None, **levels, **rest)
    torch.testing.assert_close(got, (want / mask.any(3).sum(0).clamp(min=1)[..., None]).sin() + query)


def test_deformable_aggregation_equals_grid_sample_inside_the_images():
    sizes = [[(4, 5), (2, 3)], [(3, 4), (2, 2)], [(5, 2), (1, 3)]]
    maps = [[torch.randn(2, 8, *size) for size in levels] for levels in sizes]
    points, weights, want = torch.rand(2, 6, 5, 3, 2) * 1.4 - 0.2, torch.rand(2, 6, 5, 3, 2, 4), 0
    for camera, level in itertools.product(range(3), range(2)):
        at = points[:, :, :, camera]
        found = functional.grid_sample(maps[camera][level], 2 * at - 1, align_corners=False).permute(0, 2, 3, 1)
        inside = ((at > 0) & (at < 1)).all(-1, keepdim=True)
        want = want + (found * inside * weights[:, :, :, camera, level].repeat_interleave(2, -1)).sum(2)
    features, shapes = torch.cat([x.flatten(2) for levels in maps for x in levels], 2).mT, torch.tensor(sizes)
    starts = shapes.prod(-1).flatten().cumsum(0).view(3, 2) - shapes.prod(-1)
    torch.testing.assert_close(cameras.deformable_aggregation(features, shapes, starts, points, weights), want)
