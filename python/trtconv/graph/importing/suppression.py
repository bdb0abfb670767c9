"""mmdeploy's nodes for non-maximum suppression."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.importing.foreign_deform import all_inputs
from trtconv.graph.kinds import FLOAT, INT32
from trtconv.graph.rows.boxes import as_triples, kept_boxes
from trtconv.operators.boxes import LARGEST_LIMIT, ROTATED, UPRIGHT
from trtconv.operators.shapes import fixed, require, require_rank, require_shape, unknown_shape

OPSET = 13
BATCHED = {"TRTBatchedNMS": UPRIGHT, "TRTBatchedRotatedNMS": ROTATED}


def _number(node: ir.Node, name: str, kind: type, default: float | None = None) -> Any:
    value = edit.attributes_of(node).get(name, default)
    require(
        isinstance(value, int | kind),
        f"'{name}' is {value!r}, but must be {'an integer' if kind is int else 'a number'}",
    )
    return kind(value)


def _thresholds(node: ir.Node) -> dict[str, float]:
    threshold = _number(node, "iou_threshold", float)
    require(threshold >= 0, f"'iou_threshold' is {threshold}, but must be 0 or more")
    return {"threshold": threshold, "score_threshold": _number(node, "score_threshold", float)}


def from_rotated(node: ir.Node) -> ir.Value:
    """NMSRotated has the ports of ONNX's NonMaxSuppression."""
    boxes, scores = all_inputs(node, "boxes", "scores")
    require_shape("boxes", edit.shape_of(boxes), (*unknown_shape(2), ROTATED))
    return as_triples(node, kept_boxes(edit.Emitter(node), boxes=boxes, scores=scores, **_thresholds(node)))


def output_count(node: ir.Node) -> int:
    return 2 + bool(edit.attributes_of(node).get("return_index"))


def from_batched(node: ir.Node) -> ir.Value:
    """It takes boxes [B, N, 1 or C, columns] and scores [B, N, C], and gives each image's best `keep_topk`.

    Those are boxes with their scores, labels, and perhaps indices. Zeros and -1 follow the real ones.
    """
    emit, columns, (boxes, scores) = edit.Emitter(node), BATCHED[node.op_type], all_inputs(node, "boxes", "scores")
    classes, most = _number(node, "num_classes", int), _number(node, "keep_topk", int)
    require(min(classes, most) >= 1 and classes * most <= LARGEST_LIMIT, "'num_classes' or 'keep_topk' is out of range")
    require_rank("boxes", shape := edit.shape_of(boxes) or (), 4)
    is_shared = fixed("the third axis of the boxes", shape[2]) == 1
    require_shape("boxes", shape, (*shape[:2], 1 if is_shared else classes, columns))
    require_shape("scores", edit.shape_of(scores), (*shape[:2], classes))
    rows, nothing = emit.cast(emit("Gather", emit("Shape", boxes), 1), INT32), emit.constant(-math.inf, FLOAT)
    boxes, scores = (emit.cast(each, FLOAT) for each in (boxes, scores))
    boxes, scores = emit("Transpose", boxes, perm=[0, 2, 1, 3]), emit("Transpose", scores, perm=[0, 2, 1])
    if 0 <= (background := _number(node, "background_label_id", int, -1)) < classes:
        scores = emit("Where", np.arange(classes)[:, None] == background, nothing, scores)

    # Boxes of a class's own are an image of their own.
    lists = scores if is_shared else emit("Unsqueeze", emit("Flatten", scores, axis=2), [1])
    images = emit("Reshape", emit("Flatten", boxes, axis=2), [0, -1, columns])
    limits = {"pre_max": max(_number(node, "topk", int), 0), "post_max": most}
    kept = emit(
        "Reshape", kept_boxes(emit, boxes=images, scores=lists, **_thresholds(node), **limits), [-1, classes, most]
    )
    merits = emit("Where", _is_real(emit, kept), _picked(emit, scores, kept, 2), nothing)
    kept, merits = emit("Flatten", kept), emit("Flatten", merits)
    best = _best(emit, merits, most)

    is_real, labels = _is_real(emit, best), emit("Div", best, np.int32(most))
    index = _picked(emit, kept, best, 1)
    index = index if is_shared else emit("Add", emit("Mul", labels, rows), index)
    each_column = emit("Expand", emit("Unsqueeze", index, [2]), [1, 1, columns])
    found = _picked(emit, emit("Reshape", boxes, [0, -1, columns]), each_column, 1)
    found = emit("Clip", found, 0.0, 1.0) if _number(node, "clip_boxes", int, 0) else found
    found = emit("Concat", found, emit("Unsqueeze", _picked(emit, merits, best, 1), [2]), axis=2)
    results = [emit("Where", emit("Unsqueeze", is_real, [2]), found, emit.constant(0, FLOAT))]
    results += [emit("Where", is_real, each, np.int32(-1)) for each in (labels, index)]
    for old, new in zip(node.outputs, results, strict=False):
        old.shape = None
        edit.redirect(emit, old, emit.cast(new, old.dtype or new.dtype or FLOAT))
    emit.graph.remove(node, safe=True)
    return results[0]


def _is_real(emit: edit.Emitter, indices: ir.Value) -> ir.Value:
    return emit("GreaterOrEqual", indices, np.int32(0))


def _picked(emit: edit.Emitter, table: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    return emit("GatherElements", table, emit("Max", indices, np.int32(0)), axis=axis)


def _best(emit: edit.Emitter, scores: ir.Value, count: int) -> ir.Value:
    """As TopK, but without -inf, and with ties in their order: centres that suppress nothing are only ranked."""
    centres, lists = emit("Expand", emit("Unsqueeze", scores, [2]), [1, 1, 2]), emit("Unsqueeze", scores, [1])
    best = kept_boxes(emit, boxes=centres, scores=lists, threshold=-1.0, score_threshold=-math.inf, pre_max=count)
    return emit("Squeeze", best, [1])
