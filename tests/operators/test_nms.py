"""Suppression against torchvision and Shapely, and the kernel against the reference."""

import math

import pytest
import torch
import torchvision

import trtconv
from benchmarks.boxes import clustered
from samples.centerpoint.detector import Detector
from samples.centerpoint.model import CenterPoint
from tests.support.kernels import launched_as
from trtconv_torch import ops
from trtconv_torch.reference.boxes import rotated_iou

every_kind = pytest.mark.parametrize("columns", [2, 4, 5])


def run(function, device, *inputs, **options):
    """On a GPU between guard bands, and a second time for the same result."""
    inputs = [each.to(device) if torch.is_tensor(each) else each for each in inputs]
    with launched_as():
        first, second = (function(*inputs, **options) for _ in range(2))
    first, second = (x.tolist() if torch.is_tensor(x) else [each.tolist() for each in x] for x in (first, second))
    assert first == second
    return first


def greedy(is_near, scores):
    kept = []
    for box in scores.argsort(descending=True, stable=True).tolist():
        kept += [] if is_near[kept, box].any() else [box]
    return kept


def on_a_grid(count):
    """With shared edges and corners, equal boxes, and boxes without an area."""
    return torch.randint(4, (count, 5)) * torch.tensor([1, 1, 1, 1, math.pi / 2])


def scattered(count):
    return clustered(count, 5, per_object=10)


def shapely_overlaps(boxes):
    pytest.importorskip("shapely")
    from tests.support.mmcv_extension import overlaps

    return overlaps(boxes)


@pytest.mark.parametrize("count", [1, 33, 200])
@pytest.mark.parametrize("threshold", [0.0, 0.5, 1.0])
def test_upright_boxes_are_torchvision_s(count, threshold, device):
    boxes, scores, labels = clustered(count, 4), torch.randn(count), torch.randint(3, (count,))
    boxes[::7] = boxes[::7].round()  # Some IoUs are then the threshold itself.
    boxes[3::50] = boxes[3::50].flip(1)
    assert run(ops.nms, device, boxes, scores, threshold) == torchvision.ops.nms(boxes, scores, threshold).tolist()
    want = torchvision.ops.boxes._batched_nms_vanilla(boxes, scores, labels, threshold)
    assert run(ops.nms, device, boxes, scores, threshold, labels) == want.tolist()


@pytest.mark.parametrize("draw", [scattered, on_a_grid])
def test_the_overlap_is_shapely_s(draw):
    boxes = draw(60)
    got, want = torch.stack([rotated_iou(box, boxes) for box in boxes]), shapely_overlaps(boxes)
    assert (got - want).abs().max() < 1e-5 and not got[want == 0].any() and (want > 0.3).sum() > 60


@pytest.mark.parametrize("draw", [scattered, on_a_grid])
def test_rotated_boxes_are_shapely_s(draw, device):
    boxes, scores = draw(80), torch.rand(80)
    overlaps = shapely_overlaps(boxes)
    for threshold in (0.0, 0.01, 0.21, 0.69):
        assert run(ops.nms, device, boxes, scores, threshold) == greedy(overlaps > threshold + 1e-6, scores)
    assert len(run(ops.nms, device, boxes, scores, 1.0)) == 80


def test_centres_are_suppressed_up_to_the_squared_distance(device):
    centres, scores = torch.randint(30, (300, 2)).float(), torch.rand(300)
    is_near = (centres[:, None] - centres).square().sum(2) <= 5
    assert run(ops.nms, device, centres, scores, 5) == greedy(is_near, scores)


def test_a_chain_as_long_as_the_boxes_with_equal_scores(device):
    count = 101 if device == "cpu" else 5001
    centres = torch.stack([torch.arange(count), torch.zeros(count)], 1)
    assert run(ops.nms, device, centres, torch.ones(count), 1.0) == list(range(0, count, 2))


def test_nan_is_the_best_score_but_fails_a_threshold(device):
    apart = torch.arange(14.0).view(7, 2)
    scores = torch.tensor([-0.0, math.nan, math.inf, -math.inf, 0.0, -math.nan, -1])
    assert run(ops.nms, device, apart, scores, 1) == [1, 5, 2, 0, 4, 6, 3]
    assert run(ops.nms, device, apart, scores, 1, score_threshold=-1) == [2, 0, 4]


@every_kind
def test_degenerate_boxes_overlap_none(columns, device):
    usual = torch.tensor([1.0, 1, 3, 3, 0])[:columns]
    odd = [usual.where(torch.arange(columns) != at, x) for at in range(columns) for x in (math.nan, math.inf)]
    flat = {2: [], 4: [[2, 2, 2, 2], [3, 1, 1, 3], [3, 3, 1, 1]], 5: [[1, 1, 0, 3, 0], [1, 1, 1e-8, 1e-8, 1]]}[columns]
    boxes = torch.stack([usual, *odd, *map(usual.new_tensor, flat)]).repeat(2, 1)
    kept = run(ops.nms, device, boxes, torch.zeros(len(boxes)), 0)
    assert kept == [index for index in range(len(boxes)) if index != len(boxes) // 2]


@every_kind
@pytest.mark.parametrize("count", [-3, 0, 1, 40, 99])
def test_a_count_hides_the_padding(columns, count, device):
    boxes, scores = clustered(50, columns), torch.rand(50)
    want = ops.nms(boxes[: max(count, 0)], scores[: max(count, 0)], 0.2).tolist()
    scores[max(count, 0) :] = math.nan
    inputs = boxes[None], scores[None, None], torch.tensor([0.2]), None, None, torch.tensor([count], dtype=torch.int32)
    assert run(torch.ops.trtconv.nms, device, *inputs) == [[[want + [-1] * (50 - len(want))]], [[len(want)]]]


def test_no_boxes_classes_or_images(device):
    assert run(ops.nms, device, torch.zeros(0, 4), torch.zeros(0), 0.5) == []
    padded = run(ops.padded_nms, device, torch.zeros(1, 0, 5), torch.zeros(1, 2, 0), 0.5, post_max=2)
    assert padded == [[[[-1, -1]] * 2], [[0, 0]]]
    assert run(ops.padded_nms, device, torch.zeros(1, 3, 4), torch.zeros(1, 0, 3), 0.5) == [[[]], [[]]]


def test_the_limits_cut_before_and_after(device):
    boxes, scores = torch.stack([clustered(200, 4) for _ in range(2)]), torch.rand(2, 3, 200)
    options = {"score_threshold": torch.tensor(0.3), "pre_max": 60, "post_max": 12}
    indices, counts = run(ops.padded_nms, device, boxes, scores, 0.3, **options)
    for image, kind in ((0, 0), (0, 2), (1, 1)):
        best = scores[image, kind].topk(60).indices
        want = best[torchvision.ops.nms(boxes[image, best], scores[image, kind, best], 0.3)][:12].tolist()
        assert (indices[image][kind], counts[image][kind]) == (want + [-1] * (12 - len(want)), len(want))


# Images, classes, boxes, different scores, boxes for each object, and options.
LARGE = {
    "one window": (1, 1, 4096, 2**24, 20, {}),
    "a box more": (1, 1, 4097, 50, 20, {}),
    "three windows": (1, 1, 9000, 2**24, 30, {}),
    "a long top-k": (1, 2, 70_000, 2**24, 300, {"pre_max": 5000}),
    "ties at the top-k": (2, 2, 33_000, 2, 200, {"pre_max": 500, "post_max": 83}),
    "small windows": (1, 3, 6000, 999, 400, {"post_max": 40}),
    "few pass": (1, 2, 30_000, 2**24, 50, {"score_threshold": 0.995}),
    "many lists": (3, 50, 1500, 2**24, 500, {"score_threshold": 0.05}),
}


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("case", LARGE)
def test_the_kernel_gives_the_reference_s_boxes(columns, case):
    images, classes, count, levels, per_object, options = LARGE[case]
    boxes = torch.stack([clustered(count, columns, per_object) for _ in range(images)])
    scores, labels = torch.randint(levels, (images, classes, count)) / levels, torch.randint(2, (images, count))
    inputs = boxes, scores, 1.0 if columns == 2 else 0.2, labels if classes == 2 else None
    want = [each.tolist() for each in ops.padded_nms(*inputs, **options)]
    assert run(ops.padded_nms, "cuda", *inputs, **options) == want


@pytest.mark.parametrize(
    ("columns", "rows", "options", "message"),
    [
        (3, 5, {}, "2, 4 or 5 columns, not 3"),
        (4, 6, {}, r"scores has shape \[6\], but \[5\]"),
        (4, 5, {"threshold": -0.1}, "must be 0 or more"),
        (4, 5, {"threshold": math.nan}, "must be 0 or more"),
        (4, 5, {"post_max": 0}, "at least 1, or None"),
        (4, 5, {"labels": torch.zeros(5)}, "labels holds torch.float32"),
    ],
)
def test_mistakes_are_named(columns, rows, options, message):
    with pytest.raises(trtconv.Error, match=message):
        ops.nms(torch.zeros(5, columns), torch.zeros(rows), **{"threshold": 0.5} | options)


def test_the_centerpoint_sample_decodes_a_cell_and_suppresses_its_neighbour():
    heatmap, regression = torch.full((1, 2, 3, 4), -9.0), torch.zeros(1, 8, 3, 4)
    heatmap[0, 1, 2, 1:3] = torch.tensor([0.0, -1.0])
    regression[0, :, 2, 1:3] = torch.tensor([0.5, 0.25, -1, math.log(9), math.log(2), 0, 0.1, 1])[:, None]
    found = Detector(CenterPoint((-4, -6, 0, 4, 6, 1))).decode(heatmap, regression)
    torch.testing.assert_close(found, torch.tensor([[-1, 3, -1, 9, 2, 1, math.atan(0.1), 0.5, 1]]))
