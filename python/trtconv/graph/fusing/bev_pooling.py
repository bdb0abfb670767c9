"""A product of weights and rows that is summed into cells becomes BEV pooling, which never stores it.

Whatever moves the product's rows on their way, by reshaping, transposing, selecting or sorting them, is done to the
numbers of its factors' rows instead. That is exact for any such steps, so no model has to be recognised.
"""

import functools
import math
import re
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit, inference, nodes
from trtconv.graph.folding.constants import fold_constants
from trtconv.graph.folding.precomputing import precompute
from trtconv.graph.fusing.row_sums import is_zeros
from trtconv.graph.kinds import INT32, RESHAPES
from trtconv.operators.cameras import BEV_POOL
from trtconv.operators.shapes import Shape, is_static
from trtconv.operators.sparse import SCATTER_ROWS

_TABLES = ("depth_index", "feature_index", "cells")


class _Rows(NamedTuple):
    """A tensor as rows, which run along `axis`. A negative axis is one that only broadcasting adds."""

    value: ir.Value
    axis: int
    is_factor: bool = False  # A product follows, which may make NaN even of a row of zeros.

    @property
    def shape(self) -> Shape:
        return edit.shape_of(self.value) or ()

    @property
    def width(self) -> int:
        return self.shape[self.axis] if self.axis >= 0 else 1


def precompute_selections(model: ir.Model) -> None:
    """The selections, sorts and sums of a fixed calibration are computed before they would become our layers."""

    def is_table(node: ir.Node) -> bool:
        return edit.is_op(node, "NonZero", "TopK") or edit.attributes_of(node).get("reduction", "none") != "none"

    tried: set[ir.Node] = set()
    while found := set(filter(is_table, canonicalize.constant_nodes(model))) - tried:
        tried |= found
        precompute(model)


def pool_products(model: ir.Model) -> None:
    if summed := [edit.inputs_of(node)[1] for node, _ in nodes.our_nodes(model, SCATTER_ROWS)]:
        before = edit.ancestors(summed)
        for node in edit.walk(model, "Einsum"):
            if node.outputs[0] in before:
                _multiply_by_broadcasting(node)
        inference.infer(model)
    if [node for node, _ in nodes.our_nodes(model, SCATTER_ROWS) if _pool(node)]:
        canonicalize.finish(model)
        fold_constants(model)
        precompute(model)
    if [node for node, _ in nodes.our_nodes(model, BEV_POOL) if _sort_tables(node)]:
        canonicalize.finish(model)


def _multiply_by_broadcasting(node: ir.Node) -> None:
    """An Einsum of two tensors that sums nothing is a Mul."""
    given = re.fullmatch(r"(\w+),(\w+)->(\w+)", node.attributes.get_string("equation", "").replace(" ", ""))
    if given is None or {*given[1], *given[2]} != {*given[3]} or any(len({*x}) < len(x) for x in given.groups()):
        return
    emit, factors = edit.Emitter(node), []
    for value, own in zip(edit.inputs_of(node), given.groups(), strict=False):
        value = emit("Transpose", value, perm=[own.index(axis) for axis in given[3] if axis in own])
        added = [place for place, axis in enumerate(given[3]) if axis not in own]
        factors.append(emit("Unsqueeze", value, added) if added else value)
    edit.substitute(node.outputs[0], emit("Mul", *factors))


def _sources(rows: _Rows) -> list[_Rows]:
    """The rows that these are moved from, or their factor or mask and then the rows that it applies to."""
    node, (shape, axis) = rows.value.producer(), (rows.shape, rows.axis)
    if node is None or not canonicalize.is_standard(node) or any(each.shape is None for each in edit.inputs_of(node)):
        return []
    inputs = edit.inputs_of(node)
    is_factor = rows.is_factor or node.op_type == "Mul"
    aligned = [_Rows(each, axis + edit.rank_of(each) - len(shape), is_factor) for each in inputs]
    if node.op_type == "Mul":
        return next(([a, b] for a, b in (aligned, aligned[::-1]) if _is_weighted(a, b, rows)), [])
    if node.op_type == "Where" and not is_factor:
        kept = [each for each in aligned[1:] if not is_zeros(each.value)]
        return [aligned[0], *kept] if len(kept) == 1 and _is_weighted(aligned[0], kept[0], rows) else []
    if node.op_type == "Expand":
        return aligned[:1] if aligned[0].width == rows.width else []
    found = _axis_before(node, aligned[0].shape, shape, axis) if axis >= 0 else None
    return [] if found is None else [_Rows(inputs[0], found, is_factor)]


def _is_weighted(weights: _Rows, rows: _Rows, result: _Rows) -> bool:
    return weights.width == 1 and rows.width == result.width != 1


def _axis_before(node: ir.Node, before: Shape, after: Shape, axis: int) -> int | None:
    """Of a node that moves whole rows."""
    shifted = axis + len(before) - len(after)
    if node.op_type in RESHAPES:
        parts = ((math.prod(before[:i]), math.prod(before[i + 1 :])) for i in range(len(before)))
        ends = math.prod(after[:axis]), math.prod(after[axis + 1 :])
        fits = (i for i, (a, b) in enumerate(parts) if before[i] == after[axis] and (a == ends[0] or b == ends[1]))
        return next(fits, None)
    if node.op_type == "Transpose":
        return (node.attributes.get_ints("perm") or range(len(before))[::-1])[axis]
    if node.op_type == "Slice":
        return axis if axis not in (edit.slices(node) or [axis]) else None
    if node.op_type == "Gather":
        picked = node.attributes.get_int("axis", 0) % len(before)
        return axis if axis < picked else shifted if shifted > picked else None
    if node.op_type == "GatherND":
        return shifted if axis >= edit.rank_of(node.inputs[1]) - 1 else None
    return None


def _has_weights(rows: _Rows) -> bool:
    """Whether the rows are multiplied by a number of their own somewhere on their way."""
    while sources := _sources(rows):
        if edit.producer(rows.value, "Mul") and math.prod(sources[0].shape) != 1:
            return True
        rows = sources[-1]
    return False


def _sizes(emit: edit.Emitter, rows: _Rows, may_infer: bool) -> ir.Value:
    """Its shape, with 1 for the width."""
    sizes = [1 if axis == rows.axis else size if is_static([size]) else -1 for axis, size in enumerate(rows.shape)]
    if sizes.count(-1) <= may_infer:
        return emit.constant(sizes, ir.DataType.INT64)
    return emit("Where", np.array(sizes) < 0, emit("Shape", rows.value), sizes)


def _factors(emit: edit.Emitter, rows: _Rows) -> list[tuple[ir.Value, ir.Value]]:
    """Tables, each with an index for each of the rows, which are the product of what those pick. The widest is last.

    A row that a mask has made zero gets the index -1 in that one.
    """
    sources, node = _sources(rows), rows.value.producer()
    if node is None or not sources:
        order = sorted(range(len(rows.shape)), key=lambda axis: axis == rows.axis)
        is_moved = rows.width > 1 and order != sorted(order)
        table = emit("Reshape", emit("Transpose", rows.value, perm=order) if is_moved else rows.value, [-1, rows.width])
        count = emit.cast(emit("Gather", emit("Shape", table), 0), INT32)
        return [(table, emit("Range", np.int32(0), count, np.int32(1)))]

    def moved(index: ir.Value, source: _Rows) -> ir.Value:
        if node.op_type in RESHAPES:
            return index
        index = emit("Reshape", index, _sizes(emit, source, may_infer=True))
        if node.op_type in ("Expand", "Mul", "Where"):
            return emit("Reshape", emit("Expand", index, _sizes(emit, rows, may_infer=False)), [-1])
        return emit("Reshape", emit(node.op_type, index, *node.inputs[1:], **edit.attributes_of(node)), [-1])

    if node.op_type == "Where":
        mask, kept = sources
        *weights, (table, index) = ((table, moved(index, kept)) for table, index in _factors(emit, kept))
        is_set = emit("Equal", moved(emit.cast(mask.value, INT32), mask), np.int32(kept.value is node.inputs[1]))
        return [*weights, (table, emit("Where", is_set, index, np.int32(-1)))]
    return [(table, moved(index, source)) for source in sources for table, index in _factors(emit, source)]


def _pool(node: ir.Node) -> bool:
    (base, summed, cells), emit = edit.inputs_of(node)[:3], edit.Emitter(node)
    options, rows, starts_at_zero = nodes.own_attributes(node), _Rows(summed, 1), is_zeros(base)
    if options["reduction"] != "sum" or not (starts_at_zero or options["include_base"]):
        return False
    if not is_static([rows.width]) or not _has_weights(rows):
        return False
    emit.metadata = dict(node.metadata_props)
    *weights, (features, feature_index) = _factors(emit, rows)
    depth, depth_index = weights[0]
    if len(weights) > 1:  # Their product is only a number a point.
        depth = functools.reduce(functools.partial(emit, "Mul"), (emit("Gather", *each) for each in weights))
        depth_index = emit("Range", np.int32(0), emit.cast(emit("Gather", emit("Shape", cells), 0), INT32), np.int32(1))
    arguments = {"depth": emit("Reshape", depth, [-1]), "features": features, "count": nodes.get_input(node, "count")}
    arguments |= dict(zip(_TABLES, (depth_index, feature_index, cells), strict=True))
    if is_static(length := (edit.shape_of(base) or ())[:1]):
        layer = nodes.emit_node(emit, BEV_POOL, **arguments, out_rows=length[0])
    else:
        like = emit("Expand", np.int32(0), emit("Gather", emit("Shape", base), [0]))
        layer = nodes.emit_node(emit, BEV_POOL, **arguments, like=like)
    layer.name, layer.outputs[0].type = node.name, base.type
    edit.substitute(node.outputs[0], layer.outputs[0] if starts_at_zero else emit("Add", layer.outputs[0], base))
    return True


def _sort_tables(node: ir.Node) -> bool:
    """Constant tables lose the points outside the grid, and spare the engine its sort."""
    depth_index, feature_index, cells = (edit.constant(nodes.get_input(node, port)) for port in _TABLES)
    if depth_index is None or feature_index is None or cells is None or nodes.get_input(node, "count"):
        return False
    rows = (edit.shape_of(node.outputs[0]) or ())[:1]
    inside = np.flatnonzero((cells >= 0) & (cells < rows[0]) if is_static(rows) else cells >= 0)
    if not inside.size:  # TensorRT takes no constant without elements.
        return False
    order, emit = inside[np.argsort(cells[inside], kind="stable")], edit.Emitter(node)
    for port, table in zip(_TABLES, (depth_index, feature_index, cells), strict=True):
        nodes.set_input(node, port, emit.constant(table[order]))
    nodes.set_attributes(node, is_sorted=1)
    return True
