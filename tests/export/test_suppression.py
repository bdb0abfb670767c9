"""Other libraries' functions for suppression, exported and accelerated."""

import math

import onnx
import pytest
import torch
import torchvision

import trtconv
from benchmarks.boxes import clustered
from tests.export.programs import Program
from tests.support import mmcv_extension, row_programs
from tests.support.graphs import assert_same, ours
from trtconv.runtime.cpu import CpuModel
from trtconv_torch import accelerate, export, kernels, ops

mmcv_extension.install()
SLOW = pytest.mark.slow


def exported(function, columns, count, path, **options):
    """Gives a check of the file, and of what an engine is built from."""
    example = clustered(count, columns, 5), torch.rand(count)
    export(Program(function), example, path, input_names=["boxes", "scores"], example=False, **options)
    as_engine = CpuModel(row_programs.counted(path))

    def check(boxes, scores):
        want, inputs = function(None, boxes, scores).tolist(), {"boxes": boxes.numpy(), "scores": scores.numpy()}
        assert ours(path, inputs)[0].tolist() == want
        assert as_engine(inputs)["output"].tolist() == want

    return check


def best_rotated(_, boxes, scores):
    from mmcv.ops import nms_rotated

    boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
    return nms_rotated(boxes, scores, 0.2)[0] if len(boxes) else boxes.new_zeros(0, 6)


def best_by_label(_, boxes, scores):
    boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
    return torchvision.ops.batched_nms(boxes + 9, scores, (scores * 50).long() % 2, 0.2)


def limited(_, boxes, scores):
    boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
    return boxes[ops.nms(boxes, scores, 0.2, pre_max=12, post_max=5)] if len(boxes) else boxes


@pytest.mark.parametrize(
    ("function", "columns"),
    [(best_rotated, 5), pytest.param(best_by_label, 4, marks=SLOW), pytest.param(limited, 2, marks=SLOW)],
)
def test_after_a_filter(function, columns, tmp_path):
    check = exported(function, columns, 40, tmp_path / "model.onnx", check=False)
    for scores in (torch.rand(40), torch.zeros(40), torch.linspace(1, 0.6, 40)):
        check(clustered(40, columns, 5), scores)
    if function is best_rotated:
        trtconv.build(tmp_path / "model.onnx", tmp_path / "model.engine", "fp16")


def test_inverted_boxes_and_nan_scores_in_onnx_s_own_node(tmp_path):
    check = exported(lambda _, *inputs: torchvision.ops.nms(*inputs, 0.2), 4, 30, tmp_path / "model.onnx")
    assert {node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node} == {""}
    boxes, scores = clustered(30, 4), torch.rand(30)
    boxes[::3], scores[4::9] = boxes[::3].roll(2, 1), math.nan
    check(boxes, scores)


@SLOW
def test_torchvision_s_loop_over_the_labels_of_many_boxes(tmp_path):
    def function(_, boxes, scores):
        return torchvision.ops.batched_nms(boxes, scores, (scores * 50).long() % 3, 0.1)

    exported(function, 4, 1001, tmp_path / "model.onnx", check=False)(clustered(1001, 4, 300), torch.rand(1001))


def from_above(boxes):
    x, y, length, width, heading = boxes.t()
    return torch.stack([x, y, y, length, width, x, heading], 1)


def test_accelerate_serves_mmcv_s_functions(monkeypatch):
    from mmcv import ops as mmcv

    boxes, scores, labels, run, names = clustered(40, 5, 5), torch.rand(40), torch.randint(2, (40,)), kernels.run, []
    rotated = mmcv.nms_rotated(boxes, scores, 0.2)[1]
    upright = mmcv.nms_rotated(boxes * torch.tensor([1, 1, 1, 1, 0]), scores, 0.2)[1]
    monkeypatch.setattr(kernels, "run", lambda operator, *rest: names.append(operator.name) or run(operator, *rest))
    with accelerate(torch.nn.Identity()):
        assert mmcv.nms_rotated(boxes, scores, 0.2, labels)[1].equal(rotated)
        assert mmcv.nms3d(from_above(boxes), scores, 0.2).equal(rotated)
        assert mmcv.nms3d_normal(from_above(boxes), scores, 0.2).equal(upright)
    assert names == ["nms"] * 3


def test_accelerate_serves_torchvision_s_functions(device, monkeypatch):
    boxes, scores, labels = (x.to(device) for x in (clustered(500, 4) + 9, torch.rand(500), torch.randint(3, (500,))))
    calls = (
        lambda: torchvision.ops.nms(boxes, scores, 0.4),
        lambda: torchvision.ops.batched_nms(boxes, scores, labels, 0.4),
    )
    want, run, names = [call().tolist() for call in calls], kernels.run, []
    monkeypatch.setattr(kernels, "run", lambda operator, *rest: names.append(operator.name) or run(operator, *rest))
    with accelerate(torch.nn.Identity()):
        assert [call().tolist() for call in calls] == want
    assert names == ["nms"] * 2 * (device == "cuda")


def test_boxes_that_are_sparse_rows(tmp_path):
    def forward(_, points):
        rows = ops.voxelize(points, (0.5, 0.5, 0.5), (-4, -4, -4, 4, 4, 4)).features
        boxes = torch.cat([rows[:, :2], rows[:, :2] + 2], 1)
        return boxes[torchvision.ops.nms(boxes, rows[:, 3], 0.3)]

    export(Program(forward), torch.randn(80, 4), tmp_path / "model.onnx", input_names=["x"], check=False, example=False)
    for points in (torch.randn(80, 4), torch.randn(80, 4) + 50):
        assert_same(ours(tmp_path / "model.onnx", {"x": points})[:1], [forward(None, points).numpy()])
