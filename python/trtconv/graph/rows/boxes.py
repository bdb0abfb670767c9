"""ONNX's NonMaxSuppression and RoiAlign as our operators, which take boxes with a count."""

from collections.abc import Container
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.kinds import FLOAT, INT32, INT64
from trtconv.graph.rows.mixing import aligned
from trtconv.graph.rows.padding import CAPACITY, Results, RowEmitter
from trtconv.operators import BY_NODE_TYPE
from trtconv.operators.boxes import LARGEST_LIMIT, NMS, ROI_ALIGN

OPSET = 13  # Of the standard nodes here.
OPERATORS = (NMS, ROI_ALIGN)
_MOST_BOXES = 2**28  # Of the plugin.


def kept_boxes(emit: edit.Emitter, **arguments: Any) -> ir.Value:
    """The indices of a new Nms node. A threshold may be a number."""
    for name in ("threshold", "score_threshold"):
        if isinstance(arguments.get(name), float):
            arguments[name] = emit.constant([arguments[name]], FLOAT)
    indices, counts = nodes.emit_node(emit, NMS, **arguments).outputs
    indices.dtype = counts.dtype = INT32
    return indices


def as_triples(node: ir.Node, indices: ir.Value, is_kept: ir.Value | None = None) -> ir.Value:
    """Replaces a node that gives a row of image, class and box for each kept box. The selection takes its name."""
    emit = edit.Emitter(node)
    is_real = emit("GreaterOrEqual", indices, np.int32(0))
    selection = emit.node("NonZero", [emit("And", is_real, is_kept) if is_kept else is_real], {})
    selection.name, selection.outputs[0].dtype = node.name, INT64
    selection.metadata_props.update({key: value for key, value in node.metadata_props.items() if key == CAPACITY})
    places = emit("Transpose", selection.outputs[0], perm=[1, 0])
    boxes = emit("Unsqueeze", emit.cast(emit("GatherND", indices, places), INT64), [1])
    edit.substitute(node.outputs[0], result := emit("Concat", emit("Slice", places, [0], [2], [1]), boxes, axis=1))
    return result


def adopt_standard_nodes(model: ir.Model, names: Container[str | None]) -> bool:
    """True if any of these names is such a node's."""
    found = [node for node in edit.walk(model, "NonMaxSuppression", "RoiAlign") if node.name in names]
    for node in found:
        if node.op_type == "RoiAlign":
            _adopt_pooling(node, model.opset_imports[edit.STANDARD])
        else:
            _adopt_suppression(node)
    return bool(found)


def poolings(model: ir.Model) -> list[ir.Node]:
    """The RoiAlign nodes for which we have an operator."""
    return [node for node in edit.walk(model, "RoiAlign") if node.attributes.get_string("mode", "avg") == "avg"]


def _adopt_pooling(node: ir.Node, opset: int) -> None:
    given, (input, boxes, images) = edit.attributes_of(node), edit.inputs_of(node)
    is_aligned = given.get("coordinate_transformation_mode", "half_pixel" if opset >= 16 else "") == "half_pixel"
    attributes = {name: value for name, value in given.items() if name in ROI_ALIGN.defaults}
    images = edit.Emitter(node).cast(images, INT32)
    nodes.replace_node(node, ROI_ALIGN, input=input, boxes=boxes, images=images, aligned=int(is_aligned), **attributes)


def _adopt_suppression(node: ir.Node) -> None:
    emit, (boxes, scores) = edit.Emitter(node), edit.inputs_of(node)[:2]
    most, overlap, least = (
        emit("Reshape", value, [1]) if (value := edit.input_at(node, index)) else None for index in (2, 3, 4)
    )
    first, second = (emit("Slice", boxes, [start], [start + 2], [2]) for start in (0, 2))
    if node.attributes.get_int("center_point_box", 0):
        half = emit("Mul", second, 0.5)
        corners = emit("Concat", emit("Sub", first, half), emit("Add", first, half), axis=2)
    else:  # Any two opposite corners.
        corners = emit("Concat", emit("Min", first, second), emit("Max", first, second), axis=2)
    (limit,), rows = edit.integers(node, 2, "") or [0], (edit.shape_of(boxes) or (None, None))[1]
    is_idle = limit >= (max(rows, 1) if isinstance(rows, int) else _MOST_BOXES)
    post_max = limit if not is_idle and 0 < limit <= LARGEST_LIMIT else 0
    indices = kept_boxes(
        emit, boxes=corners, scores=scores, threshold=overlap or 0.0, score_threshold=least, post_max=post_max
    )
    is_kept = None
    if not is_idle and not post_max:
        places = emit("Range", 0, emit("Gather", emit("Shape", indices), 2), 1)
        is_kept = emit("Less", places, most or 0)
    as_triples(node, indices, is_kept)


def count_boxes(node: ir.Node, emit: RowEmitter) -> Results:
    """Gives one of `OPERATORS` its boxes with one capacity, and their count."""
    operator = BY_NODE_TYPE[node.op_type]
    given = {port: value for port, value in zip(operator.inputs, node.inputs, strict=False) if value}
    axes = {port: port.rows.axis for port in given if port.rows}
    is_elsewhere = (emit.sizes.axis(value) not in (None, axes.get(port)) for port, value in given.items())
    if nodes.get_input(node, "count") or any(is_elsewhere):
        return None
    values, size = aligned(emit, [(given[port], axis) for port, axis in axes.items()], broadcasts=False)
    for port, value in zip(axes, values, strict=True):
        node.replace_input_with(operator.port(port.name), value)
    shapes = nodes.resolve(node, [*map(emit.sizes.shape, node.inputs)]).output_shapes
    nodes.set_input(node, "count", emit.count(size))
    return [*map(emit.sizes.state, node.outputs, shapes)]
