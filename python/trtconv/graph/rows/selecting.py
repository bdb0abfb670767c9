"""Nodes that select rows by a mask, by their order, or one of each value."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import FLOAT, FLOATS, INT32, INT64, NEEDS_FP32
from trtconv.graph.rows import keys
from trtconv.graph.rows.padding import Results, RowEmitter
from trtconv.graph.rows.ranges import between
from trtconv.graph.rows.shaping import reshaped
from trtconv.operators.serialised import SORT_ROWS
from trtconv.operators.shapes import Dim, is_static
from trtconv.operators.sparse import SELECT_ROWS, UNIQUE_ROWS

LARGEST_K = 3840  # Of TensorRT's TopK.
_MOST_COLUMNS = 64  # Of UniqueRows.


def _found(emit: RowEmitter, count: ir.Value, capacity: Dim, *lists: ir.Value) -> tuple[Dim, list[ir.Value]]:
    """The size that a count stands for, and the lists that it counts, within the capacity that the user allows."""
    if emit.allowed is None or emit.sizes.is_at_most(capacity, emit.allowed):
        return emit.sizes.new_count(count, capacity), list(lists)
    size = emit.limited(count, emit.sizes.smaller(capacity, emit.allowed))
    return size, [emit("Slice", each, [0], [emit.allowed]) for each in lists]


def _kept(emit: RowEmitter, mask: ir.Value) -> tuple[ir.Value, Dim]:
    """The places of the real elements that are not zero, among the stored ones, and their number."""
    shape = emit.shape(mask)
    flags = emit.sizes.state(emit.cast(emit.cast(mask, ir.DataType.BOOL), INT32), shape)
    rows, count = emit.ours(SELECT_ROWS, mask=emit("Reshape", emit.cleared(flags, 0), [-1]))
    size, (rows,) = _found(emit, count, math.prod(emit.stored(shape)), rows)
    return rows, size


def _nonzero(node: ir.Node, emit: RowEmitter) -> Results:
    (mask,), each = edit.inputs_of(node), emit.rowwise
    if not (shape := emit.stored(emit.shape(mask))):
        return None
    (rows, size), columns = _kept(emit, mask), list[ir.Value]()
    for length in map(emit.scalar, shape[:0:-1]):
        outer = each("Div", rows, length)
        rows, columns = outer, [each("Sub", rows, each("Mul", outer, length)), *columns]
    parts = [each("Reshape", column, [1, -1]) for column in (rows, *columns)]
    result = each.cast(each("Concat", *parts, axis=0) if columns else parts[0], INT64)
    emit.sizes.listed.add(result)
    return [emit.sizes.state(result, (len(shape), size))]


def _compress(node: ir.Node, emit: RowEmitter) -> Results:
    x, mask = edit.inputs_of(node)
    if "axis" not in node.attributes:
        x = reshaped(emit, x, (emit.bounded(math.prod(emit.shape(x))),))
    axis = node.attributes.get_int("axis", 0) % len(emit.shape(x))
    length = emit.bounded(emit.sizes.smaller(emit.shape(mask)[0], emit.shape(x)[axis]))  # Either may be the shorter.
    rows, size = _kept(emit, emit.fitted(mask, 0, length))
    return [emit.resized(emit("Gather", x, rows, axis=axis), x, axis, size)]


def _unique(node: ir.Node, emit: RowEmitter) -> Results:
    (x,), each, sizes = edit.inputs_of(node), emit.rowwise, emit.sizes
    if "axis" not in node.attributes:
        x = reshaped(emit, x, (emit.bounded(math.prod(emit.shape(x))),))
    rows, *rest = emit.shape(x)
    if not node.attributes.get_int("sorted", 1) or node.attributes.get_int("axis", 0) % (len(rest) + 1):
        return None
    if not is_static(rest) or not (found := keys.of(emit, x)):
        return None
    if not 1 <= (width := math.prod(rest)) * len(digits := found.digits) <= _MOST_COLUMNS:
        return None
    columns = emit("Concat", *(emit("Reshape", digit, [-1, width, 1]) for digit in digits), axis=2)
    table = emit("Reshape", columns, [-1, width * len(digits)])
    firsts, inverse, members, count = emit.ours(UNIQUE_ROWS, keys=table, count=emit.count(rows))
    size, (firsts, members) = _found(emit, count, sizes.capacity(rows), firsts, members)
    lists = ((firsts, size), (inverse, rows), (members, size))
    values = emit.resized(emit("Gather", x, firsts), x, 0, size)
    return [values, *(sizes.state(each.cast(part, INT64), (length,)) for part, length in lists)]


def _top(node: ir.Node, emit: RowEmitter) -> Results:
    """If there are fewer than k rows, it gives those. NaN is the largest number, as in PyTorch."""
    x, sizes = edit.inputs_of(node)[0], emit.sizes
    if len(node.inputs) < 2:
        return None
    (k,), axis = emit.entries(node.inputs[1]), node.attributes.get_int("axis", -1) % len(emit.shape(x))
    length, largest = emit.shape(x)[axis], bool(node.attributes.get_int("largest", 1))
    most = sizes.numbers(between(0, sizes.smaller(k, length))).high
    if sizes.axis(x) not in (None, axis) and not sizes.varies(k) and not emit.shared.is_for_engine:
        return None
    if not sizes.varies(k) and not sizes.varies(length):
        size = k
    else:
        size = emit.bounded(sizes.smaller(emit.length(k), length))
    is_wanted = x.dtype == INT64 and emit.shared.is_for_engine
    if isinstance(k, int) and k <= LARGEST_K and not sizes.varies(length) and not is_wanted:
        return None
    order: ir.Value | None
    is_short = (
        0 < most <= LARGEST_K and x.dtype in FLOATS and (x.dtype != ir.DataType.DOUBLE or emit.shared.is_for_engine)
    )
    if is_short:
        order = _best(emit, x, axis, largest, int(most))
    elif (order := _sorted(emit, x, axis, largest)) is None:
        return None
    if is_short or size != length:
        order = emit.clamped(emit("Gather", order, emit.clamped(emit.positions(size), size), axis=axis), length)
    order = emit.cast(order, INT64)
    values = emit("GatherElements", x, order, axis=axis)
    shape = emit.shape(emit.resized(values, x, axis, size))
    return [values, sizes.state(order, shape)]


def _best(emit: RowEmitter, x: ir.Value, axis: int, largest: bool, k: int) -> ir.Value:
    """The places of the best k. The padding is infinite, and so beyond all real scores."""
    shape, outer = emit.shape(x), emit.metadata
    emit.metadata = outer | {NEEDS_FP32: "1"}
    scores, worst = keys.finite(emit, x), -math.inf if largest else math.inf
    scores = emit.cleared(emit.sizes.state(scores, shape), worst)
    if not emit.sizes.is_at_most(k, emit.sizes.capacity(shape[axis])):
        scores = emit("Pad", scores, [k * (each == len(shape) + axis) for each in range(2 * len(shape))], worst)
    values, order = emit.node("TopK", [scores, [k]], {"axis": axis, "largest": int(largest), "sorted": 1}, 2).outputs
    values.dtype, order.dtype, emit.metadata = FLOAT, INT64, outer
    return emit.cast(order, INT32)


def _sorted(emit: RowEmitter, x: ir.Value, axis: int, descending: bool) -> ir.Value | None:
    """The places of all elements, with equal ones in their order."""
    if not (found := keys.of(emit, x)):
        return None
    shape, stored = emit.shape(x), emit.stored(emit.shape(x))
    last = [*range(axis), *range(axis + 1, len(shape)), axis]
    digits = [emit("Transpose", digit, perm=last) if last != sorted(last) else digit for digit in found.digits]
    others = [stored[each] for each in last[:-1]]
    columns = [emit("Reshape", digit, emit.vector([math.prod(others), -1, 1])) for digit in digits]
    table = emit("Concat", *columns, axis=2) if len(columns) > 1 else columns[0]
    settings = {"descending": int(descending), "leading_bits": found.leading_bits}
    (order,) = emit.ours(SORT_ROWS, keys=table, count=emit.count(shape[axis]), **settings)
    order = emit("Reshape", order, emit.vector([*others, -1]))
    return emit("Transpose", order, perm=np.argsort(last).tolist()) if last != sorted(last) else order


RULES: dict[str, Callable[[ir.Node, RowEmitter], Results]] = {
    "Compress": _compress,
    "NonZero": _nonzero,
    "TopK": _top,
    "Unique": _unique,
}
