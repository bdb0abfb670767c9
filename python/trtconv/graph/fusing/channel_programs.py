"""Follows each channel of a tensor back to other tensors' channels, and to the FP32 steps that are done on them.

A tensor's first and last axes number its pixels, and those between them its channels. A node is followed if it moves
only channels, or works on each element by itself. What any other node gives is a source.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.graph import edit
from trtconv.graph.folding import evaluate
from trtconv.graph.kinds import FLOAT, RESHAPES
from trtconv.operators.arithmetic import Operation
from trtconv.operators.shapes import Shape, is_static

_MOST_CHANNELS, _MOST_STEPS, _DEEPEST = 2**13, 16, 32
_COPIES = ("Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Transpose")
# What a node does to its first input, and to its second.
_BINARY = {
    "Add": (Operation.ADD, Operation.ADD),
    "Sub": (Operation.SUB, Operation.SUB_FROM),
    "Mul": (Operation.MUL, Operation.MUL),
    "Div": (Operation.DIV, Operation.DIV_INTO),
    "Max": (Operation.MAX, Operation.MAX),
    "Min": (Operation.MIN, Operation.MIN),
}
_UNARY = {
    "Abs": (Operation.ABS, 0.0),
    "Exp": (Operation.EXP, 0.0),
    "Neg": (Operation.MUL, -1.0),
    "Reciprocal": (Operation.DIV_INTO, 1.0),
    "Relu": (Operation.MAX, 0.0),
    "Sigmoid": (Operation.SIGMOID, 0.0),
    "Tanh": (Operation.TANH, 0.0),
}


class Channel(NamedTuple):
    source: ir.Value
    number: int


class Program(NamedTuple):
    """Each step is an operation and its operand. The first is a LOAD."""

    steps: tuple[tuple[Operation, Channel | float], ...]


class Traced(NamedTuple):
    programs: Array  # In the shape of the channels' axes.
    copies: bool = False  # Whether a node on the way copies or converts, which takes TensorRT a pass of its own.

    @property
    def length(self) -> int:
        return max(len(program.steps) for program in self.programs.flat)

    @property
    def channels(self) -> list[Channel]:
        """Those that it reads, in the order of the steps."""
        steps = (program.steps[index:][:1] for index in range(self.length) for program in self.programs.flat)
        return list(dict.fromkeys(operand for step in steps for _, operand in step if isinstance(operand, Channel)))


class Tracer:
    """For tensors whose shapes start with `before` and end with `after`. A source has one of these types."""

    def __init__(self, before: Shape, after: Shape, types: Collection[ir.DataType]) -> None:
        self._before, self._after, self._types = before, after, types
        self._found: dict[tuple[ir.Value, bool], Traced | None] = {}

    def channel_axes(self, value: ir.Value) -> tuple[int, ...] | None:
        """None unless it has these pixels, and a fixed number of channels."""
        shape = edit.shape_of(value) or ()
        first, last = len(self._before), len(shape) - len(self._after)
        if last < first or shape[:first] != self._before or shape[last:] != self._after:
            return None
        sizes = shape[first:last]
        return sizes if is_static(sizes) and 0 < math.prod(sizes) <= _MOST_CHANNELS else None

    def trace(self, value: ir.Value, arithmetic: bool = True, depth: int = 0) -> Traced | None:
        """Without `arithmetic`, only the nodes that move data are followed."""
        if (value, arithmetic) not in self._found:
            sizes, node, found = self.channel_axes(value), value.producer(), None
            if sizes is not None and node is not None and node.domain == edit.STANDARD and depth < _DEEPEST:
                if node.op_type in (*RESHAPES, *_COPIES, "Cast"):
                    found = self._through_move(node, value, sizes, arithmetic, depth + 1)
                elif arithmetic and value.dtype == FLOAT and not _is_bias(node):
                    found = self._through_arithmetic(node, sizes, depth + 1)
            if sizes is not None and (found is None or found.length > _MOST_STEPS):
                found = self._as_source(value, sizes)
            self._found[value, arithmetic] = found
        return self._found[value, arithmetic]

    def _as_source(self, value: ir.Value, sizes: tuple[int, ...]) -> Traced | None:
        """A map with its channels on several axes would need a pass to change its layout."""
        if value.dtype not in self._types or (self._after and len(sizes) != 1):
            return None
        return Traced(_loads([Channel(value, number) for number in range(math.prod(sizes))], sizes))

    def _through_move(
        self, node: ir.Node, value: ir.Value, sizes: tuple[int, ...], arithmetic: bool, depth: int
    ) -> Traced | None:
        data = edit.inputs_of(node)[: None if node.op_type == "Concat" else 1]
        parts = {each: found for each in data if (found := self.trace(each, arithmetic, depth))}
        if parts.keys() != set(data):
            return None
        first = parts[data[0]]
        if node.op_type == "Cast":
            return first._replace(copies=True) if value.dtype == FLOAT else None
        if node.op_type in RESHAPES:
            return first._replace(programs=first.programs.reshape(sizes))
        if node.op_type == "Expand":
            is_aligned = first.programs.ndim == len(sizes)
            return Traced(np.broadcast_to(first.programs, sizes), True) if is_aligned else None
        if not self._keeps_pixels(node, edit.rank_of(data[0])):
            return None
        results = evaluate.moved(node, lambda each: parts[each].programs.reshape(self._with_pixels(each)))
        result = results[node.outputs.index(value)] if results else None
        if result is None or result.shape != self._with_pixels(value):
            return None
        return Traced(result.reshape(sizes), True)

    def _with_pixels(self, value: ir.Value) -> tuple[int, ...]:
        """Its shape if it had one pixel."""
        return (*[1] * len(self._before), *(self.channel_axes(value) or ()), *[1] * len(self._after))

    def _keeps_pixels(self, node: ir.Node, rank: int) -> bool:
        axes: Collection[int] = [node.attributes.get_int("axis", 0) % rank]
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm", range(rank)[::-1])
            axes = [axis for axis, source in enumerate(order) if axis != source]
        elif node.op_type == "Slice":
            axes = [axis for axis, part in (edit.slices(node) or {}).items() if part != edit.WHOLE]
        return node.op_type == "Tile" or all(len(self._before) <= axis < rank - len(self._after) for axis in axes)

    def _through_arithmetic(self, node: ir.Node, sizes: tuple[int, ...], depth: int) -> Traced | None:
        """One input is followed further: that with more channels, or else that with more steps. Others are operands."""
        inputs = edit.inputs_of(node)
        followed = {
            index: found
            for index, value in enumerate(inputs[: 2 if node.op_type in _BINARY else 1])
            if node.op_type in (*_BINARY, *_UNARY, "Clip") and edit.rank_of(value) == edit.rank_of(node.outputs[0])
            if edit.constant(value) is None and (found := self.trace(value, True, depth))
        }
        if not followed:
            return None
        main = max(followed, key=lambda index: (_width(followed[index]), followed[index].length))
        steps: list[tuple[Operation, ir.Value | float]]
        if node.op_type in _BINARY:
            steps = [(_BINARY[node.op_type][main], value) for index, value in enumerate(inputs) if index != main]
        else:
            steps = [_UNARY[node.op_type]] if node.op_type in _UNARY else _bounds(node)
        programs, copies = np.broadcast_to(followed[main].programs, sizes), followed[main].copies
        for operation, given in steps:
            if (operand := self._operand(given, len(sizes), depth)) is None:
                return None
            pairs = zip(programs.flat, np.broadcast_to(operand.programs, sizes).flat, strict=True)
            programs = _array([Program((*own.steps, (operation, other.steps[0][1]))) for own, other in pairs], sizes)
            copies |= operand.copies
        return Traced(programs, copies)

    def _operand(self, given: ir.Value | float, axes: int, depth: int) -> Traced | None:
        """As programs of one step, which load it."""
        rank = len(self._before) + axes + len(self._after)
        array = edit.constant(given) if isinstance(given, ir.Value) else np.asarray(given)
        if array is not None:
            sizes = ((1,) * (rank - array.ndim) + array.shape)[len(self._before) :][:axes]
            if array.size == math.prod(sizes):
                return Traced(_loads(array.ravel().tolist(), sizes))
        return self.trace(given, False, depth) if isinstance(given, ir.Value) and edit.rank_of(given) == rank else None


def _is_bias(node: ir.Node) -> bool:
    """TensorRT adds that of a linear layer for nothing."""
    inputs = edit.inputs_of(node)
    is_linear = node.op_type == "Add" and any(edit.producer(value, "MatMul") for value in inputs)
    return is_linear and any(edit.constant(value) is not None for value in inputs)


def _bounds(clip: ir.Node) -> list[tuple[Operation, ir.Value | float]]:
    found = {
        operation: edit.input_at(clip, index) or clip.attributes.get_float(name)
        for operation, index, name in ((Operation.MAX, 1, "min"), (Operation.MIN, 2, "max"))
    }
    return [(operation, bound) for operation, bound in found.items() if bound is not None]


def _width(traced: Traced) -> int:
    return len({program.steps[0] for program in traced.programs.flat})


def _loads(operands: Collection[Channel | float], sizes: tuple[int, ...]) -> Array:
    return _array([Program(((Operation.LOAD, operand),)) for operand in operands], sizes)


def _array(programs: list[Program], sizes: tuple[int, ...]) -> Array:
    return np.fromiter(programs, object, len(programs)).reshape(sizes)
