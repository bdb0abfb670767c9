"""Takes out nodes that do nothing, branches that are never taken, and sequences whose items are known."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.folding import indexing
from trtconv.graph.folding.indexing import Results
from trtconv.operators.shapes import differ


class _Rewriter(edit.Emitter):
    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        super().__init__(node)
        self.opset = model.opset_imports.get(edit.STANDARD, 1)
        self.added: list[ir.Node] = []

    def node(self, *arguments: Any, **named: Any) -> ir.Node:
        node = super().node(*arguments, **named)
        self.added.append(node)
        return node

    def with_list(
        self, op_type: str, x: ir.Value, name: str, items: Any, count: int = 1, **more: Any
    ) -> Sequence[ir.Value]:
        """A node whose list is an attribute before opset 13, and an input from then on."""
        inputs, named = ([x], {name: [int(item) for item in items]}) if self.opset < 13 else ([x, items], {})
        return self.node(op_type, inputs, named | more, count).outputs


def simplify(model: ir.Model, node: ir.Node, is_sound: bool) -> list[ir.Node] | None:
    """The nodes that have taken the place of `node`, or None if it stays."""
    if not edit.is_op(node, *_RULES) or not node.inputs or node.inputs[0] is None or not node.outputs:
        return None
    if node.op_type != "If" and not node.op_type.startswith("Sequence") and not is_sound:
        return None
    emit = _Rewriter(model, node)
    results = _RULES[node.op_type](node, emit)
    if results is None:
        return None
    for old, new in zip(node.outputs, results, strict=False):
        edit.redirect(emit, old, new)
    emit.graph.remove(node, safe=True)
    return emit.added


def _same_shape(node: ir.Node, _: _Rewriter) -> Results:
    source = edit.inputs_of(node)[0]
    return [source] if edit.same_shape(edit.shape_of(source), edit.shape_of(node.outputs[0])) else None


def _cast(node: ir.Node, _: _Rewriter) -> Results:
    source = edit.inputs_of(node)[0]
    return [source] if source.dtype == node.attributes.get_int("to") else None


def _cast_like(node: ir.Node, emit: _Rewriter) -> Results:
    source, like = edit.inputs_of(node)
    return None if like.dtype is None else [emit("Cast", source, to=int(like.dtype), **edit.attributes_of(node))]


def _concat(node: ir.Node, emit: _Rewriter) -> Results:
    axis, parts = node.attributes["axis"].as_int(), edit.inputs_of(node)
    kept = [part for part in parts if (edit.shape_of(part) or ())[axis:][:1] != (0,)] or parts[:1]
    if len(kept) == 1:
        return kept
    return [emit("Concat", *kept, axis=axis)] if len(kept) < len(parts) else None


def _dropout(node: ir.Node, emit: _Rewriter) -> Results:
    mode = edit.input_at(node, 2)
    trains = edit.constant(mode) if mode else np.array(emit.opset < 7 and not node.attributes.get_int("is_test"))
    if trains is None or trains.any() or any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
        return None
    return edit.inputs_of(node)[:1]


def _where(node: ir.Node, emit: _Rewriter) -> Results:
    """A mask of constants may choose one side everywhere. ONNX Runtime cannot choose between booleans."""
    condition, first, second = edit.inputs_of(node)
    if (mask := edit.constant(condition)) is not None and (mask.all() or not mask.any()):
        chosen = first if mask.all() else second
        if edit.same_shape(edit.shape_of(chosen), edit.shape_of(node.outputs[0])):
            return [chosen]
    if first.dtype != ir.DataType.BOOL:
        return None
    return [emit("Or", emit("And", condition, first), emit("And", emit("Not", condition), second))]


def _branch(node: ir.Node, emit: _Rewriter) -> Results:
    condition = edit.constant(node.inputs[0])
    if condition is None or condition.size != 1:
        return None
    branch = edit.subgraphs(node).get("then_branch" if condition.item() else "else_branch")
    if branch is None or len(branch.outputs) != len(node.outputs):
        return None
    results, emit.added = list(branch.outputs), list(branch)
    branch.outputs.clear()
    branch.remove(emit.added)
    emit.graph.insert_before(node, emit.added)
    for name in list(branch.initializers):
        value = branch.initializers.pop(name)
        while value.name in emit.graph.initializers:
            value.name = f"{value.name}_"
        emit.graph.register_initializer(value)
    for graph in edit.subgraphs(node).values():  # The other branch must not count as a reader of anything.
        for unused in graph.all_nodes():
            unused.resize_inputs(0)
    return results


def _split_to_sequence(node: ir.Node, emit: _Rewriter) -> Results:
    source, split, axis = edit.inputs_of(node)[0], edit.input_at(node, 1), node.attributes.get_int("axis", 0)
    total, given = next(iter((edit.shape_of(source) or ())[axis:]), None), edit.constant(split)
    lengths: Any = given
    if split is None or (given is not None and given.ndim == 0):
        each = 1 if given is None else int(given)
        if not isinstance(total, int) or each < 1:
            return None
        lengths = np.diff([*range(0, total, each), total])
    if lengths is not None and len(lengths):
        parts = emit.with_list("Split", source, "split", lengths.astype(np.int64), len(lengths), axis=axis)
    elif emit.opset >= 13 and split and len(shape := edit.shape_of(split) or ()) == 1 and differ(shape[0], 0):
        parts = emit.with_list("Split", source, "split", emit.cast(split, ir.DataType.INT64), shape[0], axis=axis)
    else:
        return None
    if split is None and not node.attributes.get_int("keepdims", 1):
        parts = [emit.with_list("Squeeze", part, "axes", [axis])[0] for part in parts]
    return emit.node("SequenceConstruct", parts, {}).outputs


def _items(sequence: ir.Value | None) -> list[ir.Value] | None:
    """Those of a sequence that is listed, or appended to."""
    appended: list[ir.Value] = []
    while (step := edit.producer(sequence, "SequenceInsert")) and len(edit.inputs_of(step)) == 2:
        sequence, item = edit.inputs_of(step)
        appended.insert(0, item)
    start = edit.producer(sequence, "SequenceConstruct", "SequenceEmpty")
    return edit.inputs_of(start) + appended if start else None


def _sequence_at(node: ir.Node, emit: _Rewriter) -> Results:
    position, items = edit.constant(edit.input_at(node, 1)), _items(node.inputs[0])
    if position is None or position.size != 1:
        return None
    index = int(position.item())
    if items is not None:
        return [items[index]] if -len(items) <= index < len(items) else None
    # A dynamic axis in pieces of one size: their number is open, but not where each starts.
    split = edit.producer(node.inputs[0], "SplitToSequence")
    if split is None or index < 0 or len(split.inputs) != 2 or edit.shape_of(split.inputs[1]) != ():
        return None
    source, size = edit.inputs_of(split)
    start, end = (emit("Mul", emit.cast(size, ir.DataType.INT64), [count]) for count in (index, index + 1))
    return [emit("Slice", source, start, end, [split.attributes.get_int("axis", 0)])]


def _sequence_length(node: ir.Node, emit: _Rewriter) -> Results:
    items = _items(node.inputs[0])
    return None if items is None else [emit.constant(len(items))]


def _concat_from_sequence(node: ir.Node, emit: _Rewriter) -> Results:
    items, axis = _items(node.inputs[0]), node.attributes.get_int("axis", 0)
    if items and node.attributes.get_int("new_axis", 0) == 1:
        items = [emit.with_list("Unsqueeze", item, "axes", [axis])[0] for item in items]
    return [emit("Concat", *items, axis=axis)] if items else None


_RULES: dict[str, Callable[[ir.Node, _Rewriter], Results]] = {
    "Cast": _cast,
    "CastLike": _cast_like,
    "Concat": _concat,
    "ConcatFromSequence": _concat_from_sequence,
    "Dropout": _dropout,
    "Expand": _same_shape,
    "Gather": indexing.stacked_item,
    "GatherND": indexing.picked_rows,
    "Identity": lambda node, _: None if node.outputs[0].is_graph_output() else edit.inputs_of(node),
    "If": _branch,
    **dict.fromkeys(("Max", "Min"), lambda node, _: edit.inputs_of(node) if len(node.inputs) == 1 else None),
    "Reshape": _same_shape,
    "ScatterElements": indexing.assigned_column,
    "ScatterND": indexing.assigned_rows,
    "SequenceAt": _sequence_at,
    "SequenceLength": _sequence_length,
    "Slice": indexing.whole_slice,
    "SplitToSequence": _split_to_sequence,
    "Transpose": indexing.same_order,
    "Where": _where,
}
