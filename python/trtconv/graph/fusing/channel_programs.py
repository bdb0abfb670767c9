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
from trtconv.graph import edit, guards
from trtconv.graph.folding import evaluate
from trtconv.graph.kinds import FLOAT, RESHAPES
from trtconv.operators.arithmetic import Operation
from trtconv.operators.shapes import Shape, is_static

Axes = tuple[int, ...]  # Those of a tensor that number its pixels.

_MOST_CHANNELS, _MOST_STEPS, _DEEPEST = 2**13, 16, 64
_COPIES = ("Concat", "Expand", "Gather", "ScatterND", "Slice", "Split", "Tile", "Transpose")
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
    programs: Array  # In the tensor's shape at one pixel.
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
    """For tensors with these pixels, whose shapes are `before`, the channels and `after`, or transposed from that."""

    def __init__(self, before: Shape, after: Shape, source_types: Collection[ir.DataType]) -> None:
        self._leading, self._pixels, self._source_types = len(before), (*before, *after), source_types
        self._found: dict[tuple[ir.Value, Axes, bool], Traced | None] = {}

    def trace(self, value: ir.Value) -> Traced | None:
        return self._trace(value, self._usual_axes(value), True, 0)

    def _usual_axes(self, value: ir.Value) -> Axes:
        rank = edit.rank_of(value)
        return (*range(self._leading), *range(rank - len(self._pixels) + self._leading, rank))

    def _at_one_pixel(self, value: ir.Value, axes: Axes) -> tuple[int, ...] | None:
        """Its shape with 1 on `axes`. None unless those number the pixels, and the others have fixed sizes."""
        shape = edit.shape_of(value) or ()
        if len(shape) < len(axes) or tuple(shape[axis] for axis in axes) != self._pixels:
            return None
        sizes = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return sizes if is_static(sizes) and 0 < math.prod(sizes) <= _MOST_CHANNELS else None

    def _trace(self, value: ir.Value, axes: Axes, arithmetic: bool, depth: int) -> Traced | None:
        """Without `arithmetic`, only the nodes that move data are followed."""
        if (key := (value, axes, arithmetic)) not in self._found:
            sizes, node, found = self._at_one_pixel(value, axes), value.producer(), None
            if sizes and node is not None and node.domain == edit.STANDARD and depth < _DEEPEST:
                if node.op_type in (*RESHAPES, *_COPIES, "Cast") and not guards.is_limit(node):
                    found = self._through_move(node, value, axes, sizes, arithmetic, depth + 1)
                elif arithmetic and value.dtype == FLOAT and not _is_bias(node):
                    found = self._through_arithmetic(node, axes, sizes, depth + 1)
            if sizes and (found is None or found.length > _MOST_STEPS):
                found = self._as_source(value, axes, sizes)
            self._found[key] = found
        return self._found[key]

    def _as_source(self, value: ir.Value, axes: Axes, sizes: tuple[int, ...]) -> Traced | None:
        """A map with its channels on several axes would need a pass to change its layout."""
        is_split_map = len(axes) > self._leading and len(sizes) != len(axes) + 1
        if value.dtype not in self._source_types or axes != self._usual_axes(value) or is_split_map:
            return None
        return Traced(_loads([Channel(value, number) for number in range(math.prod(sizes))], sizes))

    def _through_move(
        self, node: ir.Node, value: ir.Value, axes: Axes, sizes: tuple[int, ...], arithmetic: bool, depth: int
    ) -> Traced | None:
        inputs = edit.inputs_of(node)
        data = inputs if node.op_type == "Concat" else inputs[::2] if node.op_type == "ScatterND" else inputs[:1]
        if (inner := self._axes_before(node, value, axes)) is None:
            return None
        parts = {each: found for each in data if (found := self._trace(each, inner, arithmetic, depth))}
        if parts.keys() != set(data):
            return None
        first = parts[data[0]]
        if node.op_type == "Cast":
            return first._replace(copies=True) if value.dtype == FLOAT else None
        if node.op_type in RESHAPES:
            return first._replace(programs=first.programs.reshape(sizes))
        if node.op_type == "Expand":
            return Traced(np.broadcast_to(first.programs, sizes), True)
        if node.op_type == "ScatterND":
            return _assigned(node, first, parts[data[-1]])
        results = evaluate.moved(node, lambda each: parts[each].programs)
        result = results[node.outputs.index(value)] if results else None
        return Traced(result, True) if result is not None and result.shape == sizes else None

    def _axes_before(self, node: ir.Node, value: ir.Value, axes: Axes) -> Axes | None:
        """Those of the pixels in what a node moves. None if it may move pixels."""
        first, rank = edit.inputs_of(node)[0], edit.rank_of(value)
        if node.op_type in RESHAPES:
            return self._usual_axes(first) if axes == self._usual_axes(value) else None
        if node.op_type == "Transpose":
            return tuple(node.attributes.get_ints("perm", range(rank)[::-1])[axis] for axis in axes)
        if not (own_rank := edit.rank_of(first)) or (own_rank != rank and node.op_type != "Gather"):
            return None
        along = [node.attributes.get_int("axis", 0) % own_rank]
        if node.op_type == "Slice":
            along = [axis for axis, part in (edit.slices(node) or {}).items() if part != edit.WHOLE]
        elif node.op_type in ("Cast", "Expand", "Tile"):
            along = []
        elif node.op_type == "Gather":  # The axes of its indices take the place of one.
            if any(0 <= axis - along[0] <= rank - own_rank for axis in axes):
                return None
            return tuple(axis if axis < along[0] else axis - rank + own_rank for axis in axes)
        return axes if set(along).isdisjoint(axes) else None

    def _through_arithmetic(self, node: ir.Node, axes: Axes, sizes: tuple[int, ...], depth: int) -> Traced | None:
        """One input is followed further: that with more channels, or else that with more steps. Others are operands."""
        inputs = edit.inputs_of(node)
        followed = {
            index: found
            for index, value in enumerate(inputs[: 2 if node.op_type in _BINARY else 1])
            if node.op_type in (*_BINARY, *_UNARY, "Clip") and edit.rank_of(value) == len(sizes)
            if edit.constant(value) is None and (found := self._trace(value, axes, True, depth))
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
            if (operand := self._operand(given, axes, len(sizes), depth)) is None:
                return None
            pairs = zip(programs.flat, np.broadcast_to(operand.programs, sizes).flat, strict=True)
            programs = _array([Program((*own.steps, (operation, other.steps[0][1]))) for own, other in pairs], sizes)
            copies |= operand.copies
        return Traced(programs, copies)

    def _operand(self, given: ir.Value | float, axes: Axes, rank: int, depth: int) -> Traced | None:
        """As programs of one step, which load it."""
        array = edit.constant(given) if isinstance(given, ir.Value) else np.asarray(given)
        if array is not None:
            sizes = (1,) * (rank - array.ndim) + array.shape
            if all(sizes[axis] == 1 for axis in axes):
                return Traced(_loads(array.ravel().tolist(), sizes))
        if isinstance(given, ir.Value) and edit.rank_of(given) == rank:
            return self._trace(given, axes, False, depth)
        return None


def _assigned(scatter: ir.Node, data: Traced, updates: Traced) -> Traced | None:
    """`x[:, 0::2] = y`, which PyTorch writes with the channels first."""
    indices, count = edit.constant(scatter.inputs[1]), len(data.programs)
    if indices is None or indices.shape[1:] != (1,) or scatter.attributes.get_string("reduction", "none") != "none":
        return None
    rows = indices.ravel()
    if not ((-count <= rows) & (rows < count)).all() or len(set(rows % count)) != len(rows):
        return None
    programs = data.programs.copy()
    programs[rows] = updates.programs
    return Traced(programs, True)


def _is_bias(node: ir.Node) -> bool:
    """TensorRT adds that of a linear layer for nothing."""
    inputs = edit.inputs_of(node)
    is_linear = node.op_type == "Add" and any(edit.producer(value, "MatMul") for value in inputs)
    return is_linear and any(edit.constant(value) is not None for value in inputs)


def _bounds(clip: ir.Node) -> list[tuple[Operation, ir.Value | float]]:
    found: dict[Operation, ir.Value | float | None] = {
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
