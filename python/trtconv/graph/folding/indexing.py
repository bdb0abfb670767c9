"""PyTorch writes plain indexing as whole slices, gathers and scatters. These are their simpler forms.

TensorRT 8.5 finds no implementation for some graphs with such scatters.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import RESHAPES

Results = Sequence[ir.Value] | None


def lists_every_row(scatter: ir.Node) -> bool:
    """PyTorch writes the `:` of `x[:, 1:] = y` as a scatter into rows 0, 1, 2 and so on."""
    data, indices, _ = edit.inputs_of(scatter)
    if not edit.same_shape(edit.shape_of(indices), (*(edit.shape_of(data) or ())[:1], 1)) or not edit.rank_of(data):
        return False
    if (array := edit.constant(indices)) is not None:
        return array.ravel().tolist() == list(range(len(array)))
    counter = edit.producer(edit.source_of(indices, *RESHAPES), "Range")
    return counter is not None and [edit.integers(counter, index, "") for index in (0, 2)] == [[0], [1]]


def whole_slice(node: ir.Node, _: edit.Emitter) -> Results:
    parts = edit.slices(node)
    return edit.inputs_of(node)[:1] if parts and all(part == edit.WHOLE for part in parts.values()) else None


def same_order(node: ir.Node, _: edit.Emitter) -> Results:
    order = list(node.attributes.get_ints("perm") or [1])
    return edit.inputs_of(node) if order == list(range(len(order))) else None


def picked_rows(node: ir.Node, emit: edit.Emitter) -> Results:
    rows = edit.constant(node.inputs[1])
    if rows is None or rows.shape[-1:] != (1,) or node.attributes.get_int("batch_dims", 0):
        return None
    return [emit("Gather", node.inputs[0], emit.constant(rows[..., 0]), axis=0)]


def stacked(value: ir.Value | None, axis: int) -> list[ir.Value] | None:
    """The items, if `value` is `stack(items, axis)`."""
    stack, rank = edit.producer(value, "Concat"), edit.rank_of(value)
    if stack is None or not rank or stack.attributes.get_int("axis", 0) % rank != axis % rank:
        return None
    parts, forms = [edit.producer(x, "Unsqueeze") for x in stack.inputs], ([axis % rank], [axis % rank - rank])
    items = [edit.inputs_of(part)[0] for part in parts if part and edit.integers(part, 1, "axes") in forms]
    return items if len(items) == len(parts) else None


def stacked_item(node: ir.Node, _: edit.Emitter) -> Results:
    """`stack(items)[i]`, after which the other items may need no computing."""
    items, index = stacked(node.inputs[0], node.attributes.get_int("axis", 0)), edit.constant(edit.input_at(node, 1))
    if items is None or index is None or index.ndim or not -len(items) <= index < len(items):
        return None
    return [items[int(index)]]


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
