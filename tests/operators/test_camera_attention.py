"""Attention over several cameras against `grid_sample`."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

import trtconv
from tests.support.kernels import DTYPES, check, every_arithmetic, launched_as

attend = torch.ops.trtconv.camera_attention
SIZES = [[(9, 14), (5, 7), (1, 3)], [(6, 4), (2, 2), (3, 1)]]  # Two cameras' levels.


def by_grid_sample(value, spatial_shapes, level_start_index, reference, weights, offset=None, visible=None):
    batch, queries, heads, _, levels, points = weights.shape
    total = 0
    for camera, level, point in itertools.product(range(len(spatial_shapes)), range(levels), range(points)):
        (height, width), start = spatial_shapes[camera, level].tolist(), level_start_index[camera, level]
        image = value[:, start : start + height * width].double().permute(0, 2, 3, 1).flatten(0, 1)
        at = reference[:, None, :, point % reference.shape[2], camera].double()
        seen = ((at > 0) & (at < 1)).all(3) if visible is None else visible[:, None, :, camera] != 0
        if offset is not None:
            at = at + offset[:, :, :, level, point].transpose(1, 2).double() / torch.tensor([width, height])
        grid = (2 * at - 1).nan_to_num(9).expand(-1, heads, -1, -1).flatten(0, 1)[:, None]
        found = functional.grid_sample(image.unflatten(2, (height, width)), grid, align_corners=False)
        share = torch.where(seen, weights[:, :, :, camera % weights.shape[3], level, point].transpose(1, 2), 0)
        total = total + found.view(batch, heads, -1, queries) * share[:, :, None]
    return total.permute(0, 3, 1, 2).flatten(2)


def arguments(dtype, heads, channels, anchors, points, weighted):
    shapes = torch.tensor(SIZES, dtype=torch.int32)
    areas = shapes.prod(2).flatten()
    reference = torch.rand(2, 37, anchors, 2, 2) * 1.6 - 0.3
    reference[0, :4, 0, 0, 0] = torch.tensor([0, 1, math.nan, 1e30])
    return {
        "value": torch.randn(2, int(areas.sum()), heads, channels).to(dtype),
        "spatial_shapes": shapes,
        "level_start_index": (areas.cumsum(0) - areas).int().view(2, 3),
        "reference": reference,
        "weights": torch.randn(2, 37, heads, weighted, 3, points).to(dtype),
    }


every_head = pytest.mark.parametrize(("heads", "channels"), [(8, 32), (3, 8), (2, 5)])


@every_arithmetic
@every_head
def test_points_that_count_inside_the_image(heads, channels, arithmetic):
    given = arguments(DTYPES[arithmetic], heads, channels, anchors=5, points=5, weighted=2)
    check(attend, given, by_grid_sample(**given), arithmetic)


@every_arithmetic
@every_head
@pytest.mark.parametrize("wide_offsets", [False, True])
def test_offsets_and_weights_that_the_cameras_share(heads, channels, wide_offsets, arithmetic):
    given = arguments(DTYPES[arithmetic], heads, channels, anchors=2, points=6, weighted=1)
    offset = 2 * torch.randn(2, 37, heads, 3, 6, 2)
    given["offset"] = offset if wide_offsets else offset.to(DTYPES[arithmetic])
    given["visible"] = torch.randint(-1, 2, (2, 37, 2), dtype=torch.int32)
    check(attend, given, by_grid_sample(**given), arithmetic)


@pytest.mark.parametrize("tokens", [0, 1])
def test_levels_that_do_not_fit_give_nothing(tokens, device):
    given = arguments(torch.float32, 2, 4, anchors=1, points=1, weighted=1)
    given["value"] = given["value"][:, :tokens]
    with launched_as():
        assert not attend(**{name: each.to(device) for name, each in given.items()}).any()


def test_weights_of_another_number_of_cameras_are_refused():
    with pytest.raises(trtconv.Error, match=r"weights has shape \[2, 37, 2, 3, 3, 1\]"):
        attend(**arguments(torch.float32, 2, 4, anchors=1, points=1, weighted=3))
