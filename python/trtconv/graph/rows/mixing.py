"""Nodes that treat each row by itself, and those that combine rows, for which the padding is made neutral."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import ELEMENTWISE, FLOAT, FLOATS, NEEDS_FP32, REDUCTIONS
from trtconv.graph.rows.axes import row_axis
from trtconv.graph.rows.padding import SEES_PADDING, Results, RowEmitter, extreme
from trtconv.operators.shapes import Dim


def aligned(emit: RowEmitter, places: Sequence[tuple[ir.Value, int]], broadcasts: bool) -> tuple[list[ir.Value], Dim]:
    """Tensors that share an axis, stored with one length, and that axis's size."""
    own = [emit.shape(value)[axis] for value, axis in places]
    size = emit.common(sorted(own, key=lambda each: not emit.sizes.varies(each)), broadcasts)
    pairs = zip(places, own, strict=True)
    return [x if broadcasts and length == 1 else emit.fitted(x, axis, size) for (x, axis), length in pairs], size


def in_place(node: ir.Node, *inputs: ir.Value) -> Results:
    """The node stays, and sees the padding of these inputs on purpose."""
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.metadata_props[SEES_PADDING] = "1"
    return node.outputs


def _align(node: ir.Node, emit: RowEmitter, axes: dict[int, int], broadcasts: bool) -> Dim:
    """`axes` has, by the index of an input, the axis that it shares with the others."""
    values, size = aligned(emit, [(x, axis) for index, axis in axes.items() if (x := node.inputs[index])], broadcasts)
    for index, value in zip(axes, values, strict=True):
        node.replace_input_with(index, value)
    return size


def _with_rows(node: ir.Node, emit: RowEmitter, axis: int, size: Dim) -> Results:
    for value in node.outputs:
        if value is node.outputs[0] or len(value.shape or ()) > axis:
            shape = emit.shape(value)
            emit.sizes.state(value, (*shape[:axis], size, *shape[axis + 1 :]))
    return node.outputs


def apart(node: ir.Node, emit: RowEmitter) -> Results:
    """A node in which no row reaches another."""
    axes = {index: axis for index, value in enumerate(node.inputs) if (axis := emit.sizes.axis(value)) is not None}
    if not axes or (axis := row_axis(node, axes, emit.sizes)) is None:
        return None
    rank, ranks = edit.rank_of(node.outputs[0]), {i: len(emit.shape(x)) for i, x in enumerate(node.inputs) if x}
    if node.op_type in ELEMENTWISE:
        axes = {index: axis - rank + own for index, own in ranks.items() if axis - rank + own >= 0}
    elif node.op_type in ("Concat", "ScatterElements") or (node.op_type == "ScatterND" and axis == 0):
        axes = dict.fromkeys(ranks, axis)
    elif node.op_type == "ScatterND":
        axes = {0: axis, 2: axis - rank + ranks[2]}
    size = _align(node, emit, axes, broadcasts=node.op_type in ELEMENTWISE)
    if node.op_type in ("Div", "Mod") and node.outputs[0].dtype not in FLOATS:  # A CPU stops at a division by zero.
        node.replace_input_with(1, emit.cleared(edit.inputs_of(node)[1], 1))
    if node.op_type.startswith("Scatter"):  # A later reader may not see that its indices list all rows.
        in_place(node)
    return _with_rows(node, emit, axis, size)


def _by_place(node: ir.Node, emit: RowEmitter) -> Results:
    """These keep rows apart too, on axes or in ways that requests of a batch may not be."""
    x, axis = edit.inputs_of(node)[0], emit.sizes.axis(node.inputs[0])
    if axis is None or any(emit.sizes.axis(value) is not None for value in node.inputs[1:]):
        return None
    size, given = emit.shape(x)[axis], edit.attributes_of(node)
    if node.op_type == "OneHot":
        if edit.constant(node.inputs[1]) is None:
            return None
        axis += given.get("axis", -1) % (len(emit.shape(x)) + 1) <= axis
    elif node.op_type == "Conv" and axis:
        pads = given.get("pads") or [0] * 2 * len(emit.shape(x))
        window = emit.shape(edit.inputs_of(node)[1])[axis], (given.get("strides") or [1] * axis)[axis - 2]
        if axis == 1 or window != (1, 1) or pads[axis - 2] or pads[len(emit.shape(x)) + axis - 4]:
            return None
    elif node.op_type == "BatchNormalization" and (axis == 1 or given.get("training_mode")):
        return None
    return _with_rows(node, emit, axis, size)


def _sample(node: ir.Node, emit: RowEmitter) -> Results:
    """Each row has an image and a grid of its own, as a box's mask has."""
    if {emit.sizes.axis(value) for value in node.inputs} - {0, None}:
        return None
    return _with_rows(node, emit, 0, _align(node, emit, {0: 0, 1: 0}, broadcasts=False))


def _subscripts(node: ir.Node, ranks: list[int]) -> tuple[list[list[object]], list[object]] | None:
    """A product as an Einsum: a label for each axis of its factors, and of its result. Numbers label batch axes."""

    def labels(term: str, rank: int) -> list[object]:
        before, dots, after = term.partition("...")
        return [*before, *(range(len(before + after) - rank, 0) if dots else ()), *after]

    if node.op_type == "Gemm":
        terms = [
            term[:: -1 if node.attributes.get_int(name) else 1] for term, name in (("ik", "transA"), ("kj", "transB"))
        ]
        terms, result = [*terms, *("ij"[2 - rank :] for rank in ranks[2:])], "ij"
    elif node.op_type == "MatMul":
        terms = ["...ik" if ranks[0] > 1 else "k", "...kj" if ranks[1] > 1 else "k"]
        result = "..." + "i" * (ranks[0] > 1) + "j" * (ranks[1] > 1)
    else:
        given, arrow, result = node.attributes["equation"].as_string().replace(" ", "").partition("->")
        terms = given.split(",")
        if not arrow or any(len(set(term) - {"."}) < len(term.replace(".", "")) for term in terms):
            return None
    return [*map(labels, terms, ranks)], labels(result, edit.rank_of(node.outputs[0]))


def _product(node: ir.Node, emit: RowEmitter) -> Results:
    inputs = edit.inputs_of(node)
    if (found := _subscripts(node, [len(emit.shape(value)) for value in inputs])) is None:
        return None
    (terms, result), shape = found, list(emit.shape(node.outputs[0]))
    padded = [term[axis] for term, axis in zip(terms, map(emit.sizes.axis, inputs), strict=True) if axis is not None]
    for label in dict.fromkeys(padded):
        axes = {index: term.index(label) for index, term in enumerate(terms) if label in term}
        size = _align(node, emit, axes, broadcasts=label in result or node.op_type == "Einsum")
        if label in result:
            shape[result.index(label)] = size
        else:
            in_place(node, *(emit.cleared(x, 0) if i in axes else x for i, x in enumerate(edit.inputs_of(node))))
    return [emit.sizes.state(node.outputs[0], tuple(shape))]


def _neutral(kind: str, dtype: ir.DataType | None) -> float:
    if kind.endswith(("Max", "Min", "max", "Exp", "MaxPool")):
        return extreme(dtype, largest=kind.endswith("Min"))
    return int(kind == "ReduceProd")


def _over_rows(node: ir.Node, emit: RowEmitter) -> Results:
    """A reduction or a running sum, with padding that changes nothing. Of no rows, it is that of an empty tensor."""
    x, kind, sizes = edit.inputs_of(node)[0], node.op_type, emit.sizes
    if (kept := apart(node, emit)) is not None or (axis := sizes.axis(x)) is None:
        return kept
    is_mean, size, result = kind in ("GlobalAveragePool", "ReduceMean"), emit.shape(x)[axis], node.outputs[0]
    if edit.constant(edit.input_at(node, 1)) is None and len(edit.inputs_of(node)) > 1:
        return None
    if (is_mean and x.dtype not in FLOATS) or (kind.startswith("Global") and axis < 2):
        return None
    cleared = emit.cleared(x, _neutral(kind, x.dtype))
    if not is_mean and not kind.startswith("Arg"):
        return in_place(node, cleared)
    emit.metadata |= {NEEDS_FP32: "1"} if is_mean else {}
    new = emit(kind, cleared, *node.inputs[1:], **edit.attributes_of(node))
    if is_mean:
        share = emit("Div", *(emit.cast(emit.scalar(each), FLOAT) for each in (sizes.capacity(size), size)))
        new = emit.cast(emit("Mul", emit.cast(new, FLOAT), share), x.dtype or FLOAT)
    else:  # The padding may tie with a real row.
        new.type = result.type
        new = emit("Max", emit("Min", new, emit.scalar(size - 1, ir.DataType.INT64)), np.int64(0))
    return [sizes.state(new, emit.shape(result))]


RULES: dict[str, Callable[[ir.Node, RowEmitter], Results]] = {
    **dict.fromkeys(("BatchNormalization", "Conv", "OneHot", "Trilu"), _by_place),
    "GridSample": _sample,
    **dict.fromkeys(("Einsum", "Gemm", "MatMul"), _product),
    **dict.fromkeys((*REDUCTIONS, "ArgMax", "ArgMin", "GlobalAveragePool", "GlobalMaxPool"), _over_rows),
    **dict.fromkeys(("CumSum", "LogSoftmax", "LpNormalization", "Softmax"), _over_rows),
}
