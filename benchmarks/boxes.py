"""Non-maximum suppression, beside torchvision's for upright boxes."""

import math
from typing import Any

import torch
import torchvision
from torch import Tensor

from benchmarks.timing import Prepared, Row, Rows, queued
from trtconv.operators.boxes import CENTRE, ROTATED, UPRIGHT
from trtconv_torch import ops

# Columns, boxes, boxes for each object, classes, threshold and limits.
WORKLOADS: dict[str, tuple[int, int, int, int, float, dict[str, Any]]] = {
    "upright-4096": (UPRIGHT, 4096, 20, 1, 0.5, {}),
    "upright-4096-apart": (UPRIGHT, 4096, 1, 1, 0.5, {}),
    "upright-20000": (UPRIGHT, 20_000, 20, 1, 0.5, {}),
    "rotated-4096": (ROTATED, 4096, 20, 1, 0.2, {}),
    "rotated-4096-one-heap": (ROTATED, 4096, 4096, 1, 0.2, {}),
    "centerpoint": (ROTATED, 32_400, 20, 10, 0.2, {"score_threshold": 0.1, "pre_max": 500, "post_max": 83}),
    "yolo": (UPRIGHT, 25_200, 20, 80, 0.5, {"score_threshold": 0.99, "post_max": 100}),
}


def clustered(count: int, columns: int, per_object: int = 20) -> Tensor:
    """Several noisy boxes of each object, in random order. The objects cover about a fifth of a square."""
    objects = math.ceil(count / per_object)
    side = 6 * math.sqrt(objects)
    drawn = torch.rand(objects, 5) * torch.tensor([side, side, 3, 1, 2 * math.pi]) + torch.tensor([0, 0, 3, 1.5, 0])
    boxes = drawn[torch.randint(objects, (count,))] + torch.randn(count, 5) * torch.tensor([0.5, 0.5, 0.3, 0.2, 0.2])
    centres, halves = boxes[:, :2], boxes[:, 2:4] / 2
    return {CENTRE: centres, UPRIGHT: torch.cat([centres - halves, centres + halves], 1), ROTATED: boxes}[columns]


def _measure(name: str, columns: int, count: int, per_object: int, classes: int, threshold: float, limits: Any) -> Row:
    boxes, scores = clustered(count, columns, per_object)[None], torch.rand(1, classes, count)
    want = ops.padded_nms(boxes, scores[:, :1], threshold, **limits)[0]
    boxes, scores = boxes.cuda(), scores.cuda()
    ours = Prepared(lambda: ops.padded_nms(boxes, scores, threshold, **limits)[0])
    row = {"name": name, "ours": ours.time(), "error": ours.error(want.cuda(), 0), "tolerance": 0.0}
    if columns == UPRIGHT and classes == 1:  # Both functions wait for the number of kept boxes.
        inputs = boxes[0], scores[0, 0], threshold
        for key, function in (("function", ops.nms), ("torchvision", torchvision.ops.nms)):
            row[key] = queued(lambda function=function: function(*inputs))  # type: ignore[misc]
    return row


def suppression() -> Rows:
    for name, workload in WORKLOADS.items():
        yield _measure(name, *workload)
