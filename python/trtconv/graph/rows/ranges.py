"""Interval arithmetic: the least and the greatest value of a size, or of the elements of a tensor of integers."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import onnx_ir as ir
import sympy
from sympy import Max, Min, oo

from trtconv.graph import edit, nodes
from trtconv.graph.kinds import INT64, SELECTIONS
from trtconv.operators.boxes import NMS
from trtconv.operators.shapes import Dim, Shape
from trtconv.operators.sparse import SELECT_ROWS, UNIQUE_ROWS

_LONGEST_END = 24  # In parts of an expression.


class Range(NamedTuple):
    """Both ends belong to it. Each is a SymPy expression, or infinite."""

    low: Dim
    high: Dim


ANY = Range(-oo, oo)


def is_longer(size: Dim, parts: int) -> bool:
    return any(True for _ in itertools.islice(sympy.preorder_traversal(size), parts, None))


def between(low: Dim, high: Dim) -> Range:
    ends = zip(map(sympy.S, (low, high)), ANY, strict=True)
    return Range(*(default if end.has(oo, -oo, sympy.nan) else end for end, default in ends))


def of_type(dtype: ir.DataType | None) -> Range:
    if dtype == ir.DataType.BOOL:
        return between(0, 1)
    return between(int(dtype.min), int(dtype.max)) if dtype and dtype.is_integer() and dtype != INT64 else ANY


def _endwise(function: Callable[..., Dim], ranges: Iterable[Range]) -> Range:
    return between(*(function(*ends) for ends in zip(*ranges, strict=True)))


def _hull(*ranges: Range) -> Range:
    return between(Min(*(each.low for each in ranges)), Max(*(each.high for each in ranges)))


def _negated(x: Range) -> Range:
    return Range(-x.high, -x.low)


def _product(a: Range, b: Range) -> Range:
    if a.low.is_nonnegative and b.low.is_nonnegative:
        return between(a.low * b.low, a.high * b.high)
    for fixed, other in ((a, b), (b, a)):
        if fixed.low == fixed.high and (fixed.low.is_nonnegative or fixed.low.is_negative):
            ends = [fixed.low * end for end in other]
            return between(*(ends if fixed.low.is_nonnegative else ends[::-1]))
    if not all(end.is_Rational for end in (*a, *b)):
        return ANY
    corners = [one * other for one in a for other in b]
    return Range(min(corners), max(corners))


def of_size(size: Dim, known: Callable[[Dim], Range | None]) -> Range:
    """`known` gives the ranges of the symbols, and of any other part that it wants to."""
    size = sympy.S(size)
    if (found := Range(size, size) if size.is_Rational else known(size)) is not None:
        return found
    parts = [of_size(part, known) for part in size.args]
    if size.is_Add or size.func in (Min, Max, sympy.floor):
        return _endwise(size.func, parts)
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return functools.reduce(_product, parts[:1] * int(size.exp))
    return functools.reduce(_product, parts) if size.is_Mul else ANY


def of_outputs(node: ir.Node, of: Callable[[ir.Value], Range], shape: Callable[[ir.Value], Shape]) -> list[Range]:
    """From the ranges of its inputs, and the shapes of its inputs and outputs. It may leave out the last outputs."""
    inputs, operator = edit.inputs_of(node), nodes.operator_of(node)
    if edit.is_op(node, "Unique") or operator is UNIQUE_ROWS:
        rows = math.prod(shape(inputs[0])[: 1 if operator else None])
        places = [between(0, size - 1) for size in (rows, math.prod(shape(node.outputs[0])[:1]))]
        if "axis" in node.attributes and node.attributes.get_int("axis") != 0:
            places[1] = places[0]
        return [*([] if operator else [of(inputs[0])]), *places, between(1, rows)]
    if node.domain == nodes.MARKER_DOMAIN and node.op_type == nodes.COUNTED:
        return [of(inputs[0])]
    if edit.is_op(node, "NonZero") or operator is SELECT_ROWS:
        return [between(0, Max(0, *shape(inputs[0])) - 1)]
    if operator is NMS:
        rows = shape(inputs[0])[1]
        return [between(-1, rows - 1), between(0, rows)]
    if edit.is_op(node, "ArgMax", "ArgMin", "TopK") and shape(inputs[0]):
        size = shape(inputs[0])[node.attributes.get_int("axis", -(node.op_type == "TopK"))]
        return [of(inputs[0]), between(0, size - 1)] if node.op_type == "TopK" else [between(0, Max(size - 1, 0))]
    if node.domain != edit.STANDARD or not inputs or not (node.outputs[0].dtype or ir.DataType.FLOAT).is_integer():
        return []
    found = _of_arithmetic(node, [of(value) for value in inputs], shape(inputs[0]))
    plain = (default if is_longer(end, _LONGEST_END) else end for end, default in zip(found, ANY, strict=True))
    return [Range(*plain)] * len(node.outputs)


def _of_arithmetic(node: ir.Node, given: list[Range], shape: Shape) -> Range:
    kind, x, zero = node.op_type, given[0], between(0, 0)
    if kind in ("Cast", "Compress", *SELECTIONS):
        return x
    if kind in ("Add", "Max", "Min", "Sub"):
        function = {"Max": Max, "Min": Min}.get(kind, sympy.Add)
        return _endwise(function, [x, _negated(given[1])] if kind == "Sub" else given)
    if kind == "Clip":
        low, high = (edit.input_at(node, index) for index in (1, 2))
        x = _endwise(Max, [x, given[1]]) if low else x
        return _endwise(Min, [x, given[-1]]) if high else x
    if kind in ("Concat", "Where"):
        return _hull(*given[kind == "Where" :])
    if kind in ("Abs", "Neg"):
        return _negated(x) if kind == "Neg" else between(0, _hull(x, _negated(x)).high)
    if kind == "Mul":
        return _product(*given)
    if kind == "Div" and given[1].low.is_Integer and given[1].low > 0:
        return between(Min(-(-x.low // given[1].low), 0), Max(x.high // given[1].low, 0))
    if kind == "Mod" and given[1].low.is_positive and not node.attributes.get_int("fmod"):
        return between(0, given[1].high - 1)
    if kind == "BitwiseAnd" and (highs := [each.high for each in given if each.low.is_nonnegative]):
        return between(0, Min(*highs))
    if kind in ("BitwiseAnd", "BitwiseOr", "BitwiseXor") and all(end.is_Integer for each in given for end in each):
        power = 2 ** max(int(end).bit_length() for each in given for end in (each.high, each.low + 1))
        return between(0 if all(each.low >= 0 for each in given) else -power, power - 1)
    if kind == "ConstantOfShape" and "value" in node.attributes:
        return between(*[int(node.attributes["value"].as_tensor().numpy().item())] * 2)
    if kind == "Range" and given[2].low.is_positive:
        return between(x.low, given[1].high - 1)
    if kind in ("ReduceMax", "ReduceMin"):  # That of no elements is the type's other end.
        if sympy.S(math.prod(shape)).is_positive:
            return x
        return Range(-oo, x.high) if kind == "ReduceMax" else Range(x.low, oo)
    if kind in ("CumSum", "ReduceSum") and shape:
        sizes = edit.source_of(edit.inputs_of(node)[0], "Cast")
        if nodes.operator_of(sizes.producer()) is UNIQUE_ROWS and sizes.index() == 2:  # They add up to all rows.
            return between(0, x.high)
        axes = edit.integers(node, 1, "axes") or range(len(shape))
        terms = between(0, math.prod(shape[axis] for axis in axes))
        if all(end.is_Integer for end in x):
            return _hull(*(_product(Range(end, end), terms) for end in x), zero)
        return Range(zero.low, oo) if x.low.is_nonnegative else ANY
    return ANY
