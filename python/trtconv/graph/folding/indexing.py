"""PyTorch writes plain indexing as whole slices, gathers and scatters. These are their simpler forms.

TensorRT 8.5 finds no implementation for some graphs with such scatters.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit

Results = Sequence[ir.Value] | None
_ENDLESS = 2**31 - 1


def is_whole_slice(node: ir.Node) -> bool:
    starts, ends, _, steps = (
        edit.integers(node, *place) for place in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    return bool(
        starts and ends and not any(starts) and min(ends) >= _ENDLESS and steps is not None and set(steps) <= {1}
    )


def lists_every_row(scatter: ir.Node) -> bool:
    """PyTorch writes the `:` of `x[:, 1:] = y` as a scatter into rows 0, 1, 2 and so on."""
    data, indices, _ = edit.inputs_of(scatter)
    if (array := edit.constant(indices)) is not None:
        return (
            array.shape[1:] == (1,)
            and array[:, 0].tolist() == list(range(len(array)))
            and (len(array),) == (edit.shape_of(data) or ())[:1]
        )
    source = edit.inputs_of(column)[0] if (column := edit.producer(indices, "Unsqueeze")) else None
    if (whole := edit.producer(source, "Slice")) and is_whole_slice(whole):
        source = whole.inputs[0]
    counter = edit.producer(source, "Range")
    size = counter and edit.producer(counter.inputs[1], "Gather")
    shape = size and edit.producer(size.inputs[0], "Shape")
    if not (counter and size and shape and shape.inputs[0] is data) or shape.attributes.get_int("start"):
        return False
    return [edit.integers(*place, "") for place in ((counter, 0), (counter, 2), (size, 1))] == [[0], [1], [0]]


def whole_slice(node: ir.Node, _: edit.Emitter) -> Results:
    return edit.inputs_of(node)[:1] if is_whole_slice(node) else None


def same_order(node: ir.Node, _: edit.Emitter) -> Results:
    order = list(node.attributes.get_ints("perm") or [1])
    return edit.inputs_of(node) if order == list(range(len(order))) else None


def picked_rows(node: ir.Node, emit: edit.Emitter) -> Results:
    rows = edit.constant(node.inputs[1])
    if rows is None or rows.shape[-1:] != (1,) or node.attributes.get_int("batch_dims", 0):
        return None
    return [emit("Gather", node.inputs[0], emit.constant(rows[..., 0]), axis=0)]


def _overwrites(node: ir.Node) -> bool:
    return node.attributes.get_string("reduction", "none") == "none"


def assigned_rows(node: ir.Node, _: edit.Emitter) -> Results:
    return edit.inputs_of(node)[2:] if _overwrites(node) and lists_every_row(node) else None


def assigned_column(node: ir.Node, emit: edit.Emitter) -> Results:
    """`x[:, :, 0] = y`"""
    data, indices, updates = edit.inputs_of(node)
    shape, expand = edit.shape_of(data), edit.producer(indices, "Expand")
    places = edit.constant(expand.inputs[0] if expand else indices)
    if not shape or places is None or len(np.unique(places)) != 1 or not _overwrites(node):
        return None
    axis, index = node.attributes.get_int("axis", 0) % len(shape), int(places.flat[0])
    length, column = shape[axis], (*shape[:axis], 1, *shape[axis + 1 :])
    if not isinstance(length, int) or not -length <= index < length:
        return None
    if not all(edit.same_shape(edit.shape_of(value), column) for value in (indices, updates)):
        return None
    before, after = (
        [emit("Slice", data, [start], [end], [axis])] if start < end else []
        for start, end in ((0, index % length), (index % length + 1, length))
    )
    return [emit("Concat", *before, updates, *after, axis=axis)]
