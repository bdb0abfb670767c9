import math
import random

import pytest
import torch

import trtconv
from benchmarks.grid_attention import attention_by_grid, locations_from
from tests.support.kernels import DTYPES, assert_close, check, every_arithmetic, in_fp64
from tests.support.outside import attention_by_loop
from trtconv_torch import nn, ops


def make(
    dtype,
    sizes=((9, 13), (5, 7)),
    points=(4, 4),
    batch=2,
    queries=37,
    heads=4,
    channels=32,
    reference=None,
    positions=None,
):
    """`reference` is the shape of the reference points without the queries' axis."""
    tokens, shape = sum(height * width for height, width in sizes), (batch, queries, heads, sum(points))
    locations = torch.rand(*shape, 2) * 1.3 - 0.15 if reference is None else 3 * torch.randn(*shape, 2)
    return {
        "value": torch.randn(batch, tokens, heads, channels).to(dtype),
        "spatial_shapes": torch.tensor(sizes),
        "level_start_index": None,
        "sampling_locations": locations.to(positions or dtype),
        "attention_weights": torch.randn(shape).to(positions or dtype),
        "points_per_level": points,
        "reference_points": reference
        and torch.rand(reference[0], queries, *reference[1:]).to(torch.promote_types(dtype, torch.float32)),
    }


def by_grid(arguments):
    a = in_fp64(arguments)
    sizes, points, locations = a["spatial_shapes"].tolist(), list(a["points_per_level"]), a["sampling_locations"]
    if a["reference_points"] is not None:
        locations = locations_from(a["reference_points"], locations, sizes, points, a.get("offset_scale", 0.5))
    weights = a["attention_weights"].softmax(3) if a.get("softmax") else a["attention_weights"]
    return attention_by_grid(a["value"], sizes, locations, weights, points)


def random_case(seed, dtype):
    pick = random.Random(seed)
    sizes = [(pick.choice([1, 2, 7, 19, 33]), pick.choice([1, 3, 8, 21, 50])) for _ in range(pick.choice([1, 2, 3, 5]))]
    points = [pick.choice([1, 3, 4, 6, 9]) for _ in sizes] if seed % 2 else [pick.choice([2, 4, 8])] * len(sizes)
    batch = pick.choice([1, 3])
    return make(
        dtype,
        sizes,
        points,
        batch,
        pick.choice([1, 30, 301, *[sum(height * width for height, width in sizes)] * 2]),
        pick.choice([1, 3, 4, 8]),
        [4, 8, 16, 24, 32, 64, 5, 72, 136, 21][seed % 10],
        pick.choice([None, *[(pick.choice([1, batch]), pick.choice([1, len(sizes)]), pick.choice([2, 4]))] * 2]),
        pick.choice([dtype, torch.promote_types(dtype, torch.float32)]),
    ) | {"softmax": pick.random() < 0.5, "offset_scale": pick.choice([0.5, 0.25])}


@every_arithmetic
@pytest.mark.parametrize("seed", range(30))
def test_matches_grid_sample(seed, arithmetic):
    arguments = random_case(seed, DTYPES[arithmetic])
    check(ops.deform_attention, arguments, by_grid(arguments), arithmetic)


@every_arithmetic
@pytest.mark.parametrize(("heads", "channels"), [(8, 1), (8, 7), (2, 12), (4, 18), (8, 36), (8, 45), (2, 76), (2, 132)])
def test_heads_that_start_inside_a_vector(heads, channels, arithmetic):
    """The queries are the tokens, from the coarsest level to the finest."""
    arguments = make(DTYPES[arithmetic], ((2, 3), (7, 11), (13, 22)), (4, 3, 4), 2, 369, heads, channels, (1, 3, 2))
    check(ops.deform_attention, arguments | {"softmax": True}, by_grid(arguments | {"softmax": True}), arithmetic)


@pytest.mark.gpu
def test_a_head_does_not_see_its_neighbours():
    arguments = {name: x.cuda() if torch.is_tensor(x) else x for name, x in make(torch.float16, channels=36).items()}
    want = ops.deform_attention(**arguments).unflatten(2, (4, 36))
    arguments["value"][:, :, 1] = math.nan
    got = ops.deform_attention(**arguments).unflatten(2, (4, 36))
    assert torch.equal(got[:, :, [0, 2, 3]], want[:, :, [0, 2, 3]]) and got[:, :, 1].isnan().all()


@every_arithmetic
def test_levels_on_an_axis_of_their_own_and_in_any_order(arithmetic):
    arguments = make(DTYPES[arithmetic], ((3, 4), (2, 2)), (2, 2), queries=16, heads=2, channels=8)
    value, locations = arguments["value"], arguments["sampling_locations"].unflatten(3, (2, 2))
    weights = arguments["attention_weights"].unflatten(3, (2, 2))
    want = attention_by_loop(value, [(3, 4), (2, 2)], locations, weights)
    changes = {"sampling_locations": locations, "attention_weights": weights, "points_per_level": None}
    swapped = {"value": value.roll(4, 1), "level_start_index": torch.tensor([4, 0])}
    check(ops.deform_attention, arguments | changes, want, arithmetic)
    check(ops.deform_attention, arguments | changes | swapped, want, arithmetic)


@every_arithmetic
@pytest.mark.parametrize("sizes", [[(1, 1)], [(9, 1)], [(1, 9)], [(4, 5), (1, 1)]], ids=str)
def test_levels_that_are_one_cell_wide(sizes, arithmetic):
    arguments = make(DTYPES[arithmetic], sizes, [3] * len(sizes))
    check(ops.deform_attention, arguments, by_grid(arguments), arithmetic)


@every_arithmetic
def test_anchors_take_turns(arithmetic):
    arguments = make(DTYPES[arithmetic], points=(6, 6), reference=(2, 1, 6))
    sizes, anchors = arguments["spatial_shapes"], arguments["reference_points"]
    steps = arguments["sampling_locations"].double() / sizes.flip(1).repeat_interleave(6, 0)
    locations = steps + anchors.unflatten(3, (3, 2)).repeat(1, 1, 1, 4, 1)
    want = by_grid(arguments | {"sampling_locations": locations, "reference_points": None})
    names = ("value", "spatial_shapes", "sampling_locations", "attention_weights", "reference_points")

    def run(value, spatial_shapes, **rest):
        starts = spatial_shapes.new_tensor([0, 117]).int()
        return torch.ops.trtconv.deform_attention(
            value, spatial_shapes.int(), starts, *rest.values(), [6, 6], anchors=3
        )

    check(run, {name: arguments[name] for name in names}, want, arithmetic)


@every_arithmetic
@pytest.mark.parametrize("reference", [None, (1, 1, 2)])
def test_a_wide_map(reference, arithmetic):
    dtype = DTYPES[arithmetic]
    wide = None if reference else torch.promote_types(dtype, torch.float32)
    arguments = make(dtype, [(3, 21_000)], [4], 1, 200, reference=reference, positions=wide)
    check(ops.deform_attention, arguments, by_grid(arguments), arithmetic)


@every_arithmetic
@pytest.mark.parametrize(("scale", "softmax"), [(1e-7, False), (1e6, False), (0, False), (300, True)])
def test_weights_of_any_scale(scale, softmax, arithmetic):
    dtype = DTYPES[arithmetic]
    arguments = make(dtype, positions=torch.promote_types(dtype, torch.float32)) | {"softmax": softmax}
    arguments["attention_weights"] *= scale
    arguments["value"] *= {1e-7: 1e4, 1e6: 1e-3}.get(scale, 1)
    check(ops.deform_attention, arguments, by_grid(arguments), arithmetic)


@every_arithmetic
@pytest.mark.parametrize("channels", [3, 32])
def test_wild_locations_contribute_zero(channels, arithmetic):
    arguments = make(DTYPES[arithmetic], channels=channels)
    locations = arguments["sampling_locations"]
    spoiled = torch.rand(locations.shape) < 0.2
    want = by_grid(arguments | {"sampling_locations": locations.masked_fill(spoiled, 9)})
    wild = torch.tensor([math.nan, math.inf, -math.inf, 3e9, -1e30, 6e4, -1.3e7])[torch.randint(7, spoiled.shape)]
    check(
        ops.deform_attention,
        arguments | {"sampling_locations": torch.where(spoiled, wild.to(locations), locations)},
        want,
        arithmetic,
    )


@every_arithmetic
@pytest.mark.parametrize(
    ("size", "start"),
    [
        ((5, 8), 117),
        ((5, 7), 118),
        ((5, 7), -1),
        ((-5, -7), 117),
        ((0, 7), 117),
        ((2**16, 2**16), 0),
        ((1, 2), 2**31 - 1),
    ],
)
def test_a_level_that_does_not_fit_gives_nothing(size, start, arithmetic):
    arguments = make(DTYPES[arithmetic], queries=152)
    want = by_grid(arguments | {"attention_weights": arguments["attention_weights"] * (torch.arange(8) < 4)})
    inputs = {
        "value": arguments["value"],
        "locations": arguments["sampling_locations"],
        "weights": arguments["attention_weights"],
    }
    levels = {
        "spatial_shapes": torch.tensor([(9, 13), size]).int(),
        "level_start_index": torch.tensor([0, start]).int(),
    }
    check(torch.ops.trtconv.deform_attention, inputs | levels | {"points_per_level": [4, 4]}, want, arithmetic)


@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}, {"sizes": [(0, 3)], "points": [2]}], ids=str)
def test_nothing_to_do(empty, device):
    arguments = {
        name: item.to(device) if torch.is_tensor(item) else item for name, item in make(torch.float32, **empty).items()
    }
    output = ops.deform_attention(**arguments)
    assert output.shape == (*arguments["attention_weights"].shape[:2], 128) and not output.any()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"spatial_shapes": [(9, 13), (6, 7)]}, r"size \[6, 7\] from token 117 on does not fit 152 tokens"),
        ({"spatial_shapes": [(9, 13)]}, r"spatial_shapes has shape \[1, 2\], but \[2, 2\]"),
        ({"points_per_level": [4, 3]}, r"locations has shape \[2, 37, 4, 8, 2\], but \[2, 37, 4, 7, 2\]"),
        ({"reference_points": torch.zeros(2, 37, 2, 3)}, "2 numbers for a point or 4 for a box"),
    ],
)
def test_mistakes_are_named(change, words):
    with pytest.raises(trtconv.Error, match=words):
        ops.deform_attention(**make(torch.float32) | change)


def test_the_layer_adds_its_query_to_its_attention():
    layer = nn.MultiScaleDeformableAttention(32, 4, 2, 3).double().eval()
    assert_close(layer.sampling_offsets.bias.view(4, 2, 3, 2)[1, 1], [[0, 1], [0, 2], [0, 3]], 1e-6)
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.3)
    query, value, boxes = (
        torch.randn(5, 2, 32).double(),
        torch.randn(18, 2, 32).double(),
        torch.rand(2, 5, 2, 4).double(),
    )
    sizes, first = [(3, 4), (2, 3)], query.transpose(0, 1)
    locations = locations_from(boxes, layer.sampling_offsets(first).view(2, 5, 4, 6, 2), sizes, [3, 3])
    weights = layer.attention_weights(first).view(2, 5, 4, 6).softmax(3)
    sums = attention_by_grid(
        layer.value_proj(value.transpose(0, 1)).view(2, 18, 4, 8), sizes, locations, weights, [3, 3]
    )
    got = layer(query, value=value, reference_points=boxes, spatial_shapes=sizes)
    assert_close(got, layer.output_proj(sums).transpose(0, 1) + query, 1e-12)
