"""Gathers and scatters, whose indices or whose tables may be padded."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import ELEMENTWISE, EXACT, FLOAT, FLOATS, INT32, INT64, MOVES, NEEDS_FP32, SELECTIONS
from trtconv.graph.rows.mixing import aligned, in_place
from trtconv.graph.rows.padding import Results, RowEmitter
from trtconv.operators.shapes import Dim, is_static
from trtconv.operators.sparse import SCATTER_ROWS
from trtconv.signature import INDEX_SUFFIX, RANGE_SUFFIX

REDUCTIONS = {"add": "sum", "max": "max", "min": "min", "none": "last"}
_WHOLE_FLOATS = 2.0**24  # FP32 has every integer up to it.


def _within(emit: RowEmitter, indices: ir.Value, lengths: Sequence[Dim]) -> ir.Value:
    """As int32, counted from the front and in range. A flag shows a real one that was not.

    With several lengths, the last axis has an index for each.
    """
    sizes, each, shape = emit.sizes, emit.rowwise, emit.shape(indices)
    low, high = sizes.range(indices)
    is_proved = sizes.is_at_most(0, low) and all(sizes.is_at_most(high + 1, length) for length in lengths)
    if indices in sizes.listed and (is_proved or all(sizes.is_given(n) or not sizes.varies(n) for n in lengths)):
        return sizes.state(each.cast(indices, INT32), shape)

    def listed(given: Sequence[Dim], dtype: ir.DataType = INT32) -> ir.Value:
        return emit.vector(given, dtype) if len(given) > 1 else emit.scalar(given[0], dtype)

    if not is_proved:
        dtype = indices.dtype or INT64
        below = emit("Less", indices, listed([-length for length in lengths], dtype))
        outside = emit("Or", below, emit("Not", emit("Less", indices, listed(lengths, dtype))))
        emit.forbid(INDEX_SUFFIX, emit.cleared(sizes.state(emit.cast(outside, INT32), shape), 0))
    indices = each.cast(indices, INT32)
    if not sizes.is_at_most(0, low):
        indices = each("Where", each("Less", indices, np.int32(0)), each("Add", indices, listed(lengths)), indices)
    indices = each("Max", each("Min", indices, listed([length - 1 for length in lengths])), np.int32(0))
    return sizes.state(indices, shape)


def _gather(node: ir.Node, emit: RowEmitter) -> Results:
    (data, indices), sizes = edit.inputs_of(node), emit.sizes
    shape, places = emit.shape(data), emit.shape(indices)
    first = node.attributes.get_int("axis", 0) % len(shape)
    axes, result = range(first, first + 1), (*shape[:first], *places, *shape[first + 1 :])
    if node.op_type == "GatherND":
        if not is_static(places[-1:]) or node.attributes.get_int("batch_dims"):
            return None
        axes, result = range(places[-1]), (*places[:-1], *shape[places[-1] :])
    elif node.op_type == "GatherElements":  # On its other axes, the indices may be fewer than the data.
        result = places
        for axis in {sizes.axis(data), sizes.axis(indices)} - {first, None}:
            assert axis is not None
            if sizes.stands_for(places[axis], shape[axis]):
                result = (*places[:axis], shape[axis], *places[axis + 1 :])
            elif not sizes.stands_for(shape[axis], places[axis]):
                emit.length(shape[axis] - places[axis])
                data = emit.fitted(data, axis, places[axis])
    sizes.state(node.outputs[0], result)
    if sizes.axis(data) not in axes and sizes.axis(indices) is None:
        node.replace_input_with(0, data)
        return node.outputs
    valid = _within(emit, indices, [shape[axis] for axis in axes])
    if node.op_type == "GatherND":
        valid = indices if edit.source_of(valid, "Cast") is edit.source_of(indices, "Cast") else valid
        valid = emit.rowwise.cast(valid, INT64)
    return in_place(node, data, valid)


def _repeats_a_column(indices: ir.Value) -> bool:
    while (edit.shape_of(indices) or ())[1:].count(1) < edit.rank_of(indices) - 1:
        node = edit.producer(indices, "Cast", "Expand", "Tile")
        if node is None or edit.rank_of(node.inputs[0]) != edit.rank_of(indices):
            return False
        indices = edit.inputs_of(node)[0]
    return True


def _targets(node: ir.Node, emit: RowEmitter) -> tuple[ir.Value, ir.Value, int] | None:
    """Any scatter as one of rows: each row's stored place in the base, the updates, and the axes that make a place."""
    (base, indices, updates), sizes = edit.inputs_of(node), emit.sizes
    shape, rank = emit.shape(base), len(emit.shape(indices))
    is_nd = node.op_type == "ScatterND"
    for axis in sorted({each for each in map(sizes.axis, (indices, updates)) if each is not None}):
        if axis >= rank - is_nd:
            return None
        indices, updates = aligned(emit, [(indices, axis), (updates, axis)], broadcasts=False)[0]
    places, axis = emit.shape(indices), node.attributes.get_int("axis", 0) % len(shape)
    depth = places[-1] if is_nd else len(shape)
    if not is_nd and axis == 0 and places[1:] == shape[1:] and _repeats_a_column(edit.inputs_of(node)[1]):
        depth = 1
        for _ in places[1:]:
            indices = sizes.state(emit("Gather", indices, 0, axis=1), (places[0], *emit.shape(indices)[2:]), indices)
        places = places[:1]
    if not isinstance(depth, int) or any(map(sizes.varies, shape[depth:])):
        return None
    if is_nd:
        valid, places = _within(emit, indices, shape[:depth]), places[:-1]
        columns = [emit("Gather", valid, each, axis=rank - 1) for each in range(depth)]
    else:
        columns = [emit.along(emit.positions(size), each, rank) for each, size in enumerate(places[:depth])]
        columns[axis] = _within(emit, indices, [shape[axis]])
        for each in {*range(depth)} - {axis}:
            if not sizes.stands_for(shape[each], places[each]) and not sizes.stands_for(places[each], shape[each]):
                emit.length(shape[each] - places[each])
    strides = emit.stored(shape[1:depth])
    index = functools.reduce(
        lambda outer, pair: emit("Add", emit("Mul", outer, emit.scalar(pair[0])), pair[1]),
        zip(strides, columns[1:], strict=True),
        columns[0],
    )
    return sizes.state(emit("Identity", index), places), updates, depth


def writes_at_points(node: ir.Node) -> bool:
    """Whether it writes floats at rounded coordinates. Several points may then meet, and TensorRT would keep any."""
    pending, seen = [edit.inputs_of(node)[1]], set[ir.Value]()
    while pending and node.outputs[0].dtype in FLOATS:
        source = edit.producer(pending.pop(), *ELEMENTWISE, *MOVES)
        read = edit.inputs_of(source)[: 1 if edit.is_op(source, *SELECTIONS) else None] if source else []
        if edit.is_op(source, "Cast") and read[0].dtype in FLOATS:
            return True
        pending += (found := {value for value in read if value.dtype in (INT32, INT64)} - seen)
        seen |= found
    return False


def _scatter(node: ir.Node, emit: RowEmitter) -> Results:
    base, reduction = edit.inputs_of(node)[0], REDUCTIONS.get(node.attributes.get_string("reduction", "none"))
    if reduction is None or (targets := _targets(node, emit)) is None:
        return None
    (index, updates, depth), shape = targets, emit.shape(base)
    rows, width = math.prod(emit.stored(shape[:depth])), emit.vector([-1, math.prod(shape[depth:])])
    has_count = depth == 1 and emit.sizes.axis(base) == 0
    is_projected = writes_at_points(node)
    is_plain = reduction == "last" and (base.dtype not in FLOATS or (emit.shared.is_for_engine and not is_projected))
    if reduction != "last" and base.dtype not in FLOATS:  # Padding must not count as too large.
        base, updates = emit.cleared(base, 0), emit.cleared(updates, 0)
    index = emit("Reshape", emit.cleared(index, -1), [-1])
    table, sources = (emit("Reshape", value, width) for value in (base, updates))
    if is_plain:
        result = _overwritten(emit, table, index, sources, rows)
    elif base.dtype not in FLOATS:
        is_small = _is_small(emit, base) and _is_small(emit, updates)
        result = _reduced_integers(emit, table, index, sources, reduction, is_small)
    else:
        count = emit.count(shape[0]) if has_count else None
        (result,) = emit.ours(
            SCATTER_ROWS,
            base=table,
            features=sources,
            index=index,
            base_count=count,
            reduction=reduction,
            include_base=1,
        )
        if reduction == "sum" and (path := _path_to_division(node.outputs[0])):  # A mean, whose sums may be large.
            for step in (*path, *filter(None, [result.producer()])):
                step.metadata_props[NEEDS_FP32] = "1"
    target = [-1 if axis == (emit.sizes.axis(base) or 0) else size for axis, size in enumerate(shape)]
    return [emit.sizes.state((emit.rowwise if has_count else emit)("Reshape", result, emit.vector(target)), shape)]


def _overwritten(emit: RowEmitter, table: ir.Value, index: ir.Value, sources: ir.Value, rows: Dim) -> ir.Value:
    """The padding goes to one more row, which is then cut off."""
    dtype = table.dtype or FLOAT
    table, sources = (emit.cast(value, INT32 if dtype == ir.DataType.BOOL else dtype) for value in (table, sources))
    index = emit("Where", emit("Less", index, np.int32(0)), emit.scalar(rows), index)
    places = emit.cast(emit("Reshape", index, [-1, 1]), INT64)
    written = emit("ScatterND", emit("Pad", table, [0, 0, 1, 0]), places, sources)
    return emit.cast(emit("Slice", written, [0], [-1], [0]), dtype)


def _is_small(emit: RowEmitter, x: ir.Value) -> bool:
    return all(abs(end) < _WHOLE_FLOATS for end in emit.sizes.numbers(emit.sizes.range(x)))


def _reduced_integers(
    emit: RowEmitter, table: ir.Value, index: ir.Value, sources: ir.Value, kind: str, is_small: bool
) -> ir.Value:
    """ScatterRows takes floats and sums them in FP64, so it is exact for what FP32 holds. A flag shows the rest."""
    emit.metadata[NEEDS_FP32] = emit.rowwise.metadata[NEEDS_FP32] = "1"
    base, features = emit.cast(table, FLOAT), emit.cast(sources, FLOAT)
    (result,) = emit.ours(SCATTER_ROWS, base=base, features=features, index=index, reduction=kind, include_base=1)
    for floats in (base, features, result) if kind == "sum" and not is_small else (result,):
        emit.forbid(RANGE_SUFFIX, emit("Not", emit("Less", emit("Abs", floats), _WHOLE_FLOATS)))
    whole = table.dtype if table.dtype in (INT32, INT64) else INT32
    return emit.cast(emit.cast(result, whole), table.dtype or whole)


def _path_to_division(value: ir.Value) -> list[ir.Node]:
    for node in value.consumers():
        if edit.is_op(node, "Div"):
            return [node]
        if edit.is_op(node, *EXACT, "Clip", "Max", "Where") and (path := _path_to_division(node.outputs[0])):
            return [node, *path]
    return []


RULES: dict[str, Callable[[ir.Node, RowEmitter], Results]] = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _gather),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
}
