"""Finds the RMS norm over each pixel's channels that video decoders have, with the scales and the activation after it.

It reads a volume's graph with or without a precision. Casts between floats only round, so it looks through them.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.graph import edit
from trtconv.graph.fusing import epilogue
from trtconv.graph.kinds import FLOATS
from trtconv.operators.volumetric import MOST_NORM_CHANNELS

_TO_LAST, _TO_FIRST = (0, 2, 3, 4, 1), (0, 4, 1, 2, 3)
_LEAST, _MOST = 1e-30, 1e30  # The kernel's constants are FP32, and it multiplies by an inverse.


class ChannelNorm(NamedTuple):
    """output = activation(source / max(sqrt(sum(source * source) + epsilon), floor) * scale + bias)"""

    source: ir.Value
    output: ir.Value
    epsilon: float
    floor: float
    scale: Array
    bias: Array
    activation: dict[str, Any]


class _Sum(NamedTuple):
    """factor * (sum(source * source) + epsilon), or as a length, factor * max(sqrt(...), floor)."""

    source: ir.Value
    axis: int
    factor: float = 1.0
    epsilon: float = 0.0
    floor: float = 0.0


def ends_of(node: ir.Node) -> list[ChannelNorm]:
    """If the node divides a volume by its pixels' lengths, that norm up to each tensor that could be its output."""
    if not edit.is_op(node, "Div", "Mul") or edit.rank_of(node.outputs[0]) != 5:
        return []
    first, second = edit.inputs_of(node)
    if node.op_type == "Div":
        options = [(first, _length(second))]
    else:
        options = [(first, _inverse_length(second)), (second, _inverse_length(first))]
    for volume, length in options:
        if length and uncast(volume) is length.source and _has_shape_of(node.outputs[0], volume):
            return [norm for norm in _follow(length, node.outputs[0]) if _fits(norm)]
    return []


def uncast(value: ir.Value) -> ir.Value:
    while (cast := edit.producer(value, "Cast")) and {value.dtype, edit.inputs_of(cast)[0].dtype} <= set(FLOATS):
        value = edit.inputs_of(cast)[0]
    return value


def _has_shape_of(value: ir.Value, other: ir.Value) -> bool:
    return edit.rank_of(other) == 5 and edit.same_shape(edit.shape_of(value), edit.shape_of(other))


def _number(value: ir.Value | None) -> float:
    """NaN unless it is one constant."""
    array = edit.constant(value and uncast(value))
    return float(array.item()) if array is not None and array.size == 1 else math.nan


def _with_number(node: ir.Node) -> tuple[ir.Value, float]:
    """For a node whose two inputs may come in either order."""
    first, *others = edit.inputs_of(node)
    if len(others) != 1:
        return first, math.nan
    return (first, _number(others[0])) if math.isnan(_number(first)) else (others[0], _number(first))


def _maker(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Looks through a broadcast too. The caller checks the shape of the result."""
    while expand := edit.producer(value := uncast(value), "Expand"):
        value = edit.inputs_of(expand)[0]
    return edit.producer(value, *op_types)


def _inverse_length(value: ir.Value) -> _Sum | None:
    if node := _maker(value, "Reciprocal"):
        return _length(edit.inputs_of(node)[0])
    if (node := _maker(value, "Div")) and _number(node.inputs[0]) == 1:
        return _length(edit.inputs_of(node)[1])
    if (node := _maker(value, "Pow")) and _number(node.inputs[1]) == -0.5:
        return _root(node)
    return None


def _length(value: ir.Value) -> _Sum | None:
    floor = 0.0
    if node := _maker(value, "Max"):
        value, floor = _with_number(node)
    elif (node := _maker(value, "Clip")) and edit.input_at(node, 2) is None:
        value, floor = edit.inputs_of(node)[0], _number(edit.input_at(node, 1))
    length = None
    if node := _maker(value, "ReduceL2"):
        length = _reduced(node, node.inputs[0])
    elif (node := _maker(value, "Sqrt", "Pow")) and (node.op_type == "Sqrt" or _number(node.inputs[1]) == 0.5):
        length = _root(node)
    return length._replace(floor=floor / length.factor) if length and floor >= 0 else None


def _root(node: ir.Node) -> _Sum | None:
    value, epsilon, factor = edit.inputs_of(node)[0], 0.0, 1.0
    if add := _maker(value, "Add"):
        value, epsilon = _with_number(add)
    if product := _maker(value, "Mul"):
        value, factor = _with_number(product)
    total = None
    if reduction := _maker(value, "ReduceSumSquare"):
        total = _reduced(reduction, reduction.inputs[0])
    elif reduction := _maker(value, "ReduceSum", "ReduceMean"):
        total = _reduced(reduction, _squared(edit.inputs_of(reduction)[0]))
    if total is None or not (_LEAST < factor < _MOST and epsilon >= 0):
        return None
    factor *= total.factor
    return total._replace(factor=math.sqrt(factor), epsilon=epsilon / factor)


def _squared(value: ir.Value) -> ir.Value | None:
    node = edit.producer(uncast(value), "Mul", "Pow")
    if node is None:
        return None
    base, other = map(uncast, edit.inputs_of(node))
    return base if (other is base if node.op_type == "Mul" else _number(other) == 2) else None


def _reduced(node: ir.Node, source: ir.Value | None) -> _Sum | None:
    axes, shape = edit.integers(node, 1, "axes") or [], edit.shape_of(source) or ()
    if source is None or len(shape) != 5 or len(axes) != 1 or not node.attributes.get_int("keepdims", 1):
        return None
    channels = shape[axes[0]]
    if not isinstance(channels, int) or not 0 < channels <= MOST_NORM_CHANNELS:
        return None
    return _Sum(uncast(source), axes[0] % 5, 1 / channels if node.op_type == "ReduceMean" else 1.0)


def _permutes(node: ir.Node | None, order: tuple[int, ...]) -> bool:
    return node is not None and edit.is_op(node, "Transpose") and edit.attributes_of(node).get("perm") == order


def _follow(length: _Sum, value: ir.Value) -> Iterator[ChannelNorm]:
    """Some models move the channels last for the norm, and then back."""
    source, axis = length.source, length.axis
    if axis == 4 and (moved := source.producer()) and _permutes(moved, _TO_LAST):
        source = uncast(edit.inputs_of(moved)[0])
    elif axis != 1:
        return
    ones = np.ones((edit.shape_of(length.source) or ())[axis])
    norm = ChannelNorm(source, value, length.epsilon, length.floor, ones / length.factor, 0 * ones, {})
    while True:
        if axis == 1:
            yield norm._replace(output=value)
        if not norm.activation and (reader := epilogue.sigmoid_gate(value)):
            norm = norm._replace(activation={"activation": "silu"})
        elif (reader := edit.sole_consumer(value)) is None:
            return
        elif axis == 4 and _permutes(reader, _TO_FIRST):
            axis = 1
        elif not norm.activation and (affine := epilogue.channel_affine(reader, value, axis)):
            with np.errstate(all="ignore"):
                norm = norm._replace(scale=norm.scale * affine[0], bias=norm.bias * affine[0] + affine[1])
        elif not norm.activation and isinstance(found := epilogue.activation_in(reader), dict):
            norm = norm._replace(activation=found)
        elif not edit.is_op(reader, "Cast") or reader.outputs[0].dtype not in FLOATS:
            return
        value = reader.outputs[0]


def _fits(norm: ChannelNorm) -> bool:
    limits_fit = all(number == 0 or _LEAST < number < _MOST for number in (norm.epsilon, norm.floor))
    return limits_fit and all((np.abs(array) < _MOST).all() for array in (norm.scale, norm.bias))
