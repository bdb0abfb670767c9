"""What is known of each tensor while a graph is followed.

A tensor holds rows, or is a computed shape with the batch size in it, or is shared: the same in every batch.
"""

import enum
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from trtconv.arrays import Array
from trtconv.graph import edit
from trtconv.graph.folding import evaluate
from trtconv.graph.folding.sizes import Sizes
from trtconv.graph.kinds import ELEMENTWISE, INT32, INT64, MOVES
from trtconv.operators.shapes import Dim, Shape, is_static, unknown

BATCH = sympy.Dummy("batch", integer=True, positive=True)
_SOME_FUNCTION = sympy.Function("f", integer=True)
_LONGEST_SHAPE = 64


class UnprovedError(Exception):
    """Ends a sentence about a layer."""


def expect(condition: object, reason: str = "can mix the rows of a batch") -> None:
    if not condition:
        raise UnprovedError(reason)


class Content(enum.Enum):
    OWN = enum.auto()  # Each element follows from its own request alone.
    ROW_NUMBERS = enum.auto()  # Each is an index into its own request's rows, as of `arange(batch)`.
    ROW_INDICES = enum.auto()  # The first along the last axis is such an index, and the others are its own.
    PIXEL_LIST = enum.auto()  # The batch's active pixels, which only a masked convolution can read.
    PLACED = enum.auto()  # It depends on a row's place in the batch, so only its shape may be used.


class Rows(NamedTuple):
    """The axis has the form [outer, batch, inner]. Heads that are folded into the batch make `inner` more than 1."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1
    content: Content = Content.OWN
    span: Dim = 1  # Of row numbers: the `inner` of the axis that they index.
    spare: Dim = 0  # Of row numbers: how much may be added to each before it leaves its request's rows.

    @property
    def size(self) -> Dim:
        return self.outer * BATCH * self.inner


def has_batch(size: Dim) -> bool:
    return bool(sympy.S(size).has(BATCH))


def equal(a: Dim, b: Dim) -> bool:
    return bool(a == b or sympy.expand(a - b) == 0)


def _is_whole(size: Dim) -> bool:
    """SymPy doubts a floor whose divisor may be zero."""
    return bool(size.replace(sympy.floor, lambda _: unknown()).is_integer)


def quotient(a: Dim, b: Dim) -> Dim:
    """Which must be whole, and the same in every batch."""
    found = sympy.cancel(sympy.S(a) / b)
    expect(_is_whole(found) and not has_batch(found))
    return found


def _opaque(*sizes: Dim) -> Dim:
    return _SOME_FUNCTION(unknown(), BATCH) if any(map(has_batch, sizes)) else sympy.Dummy(integer=True)


def _divided(a: Dim, b: Dim) -> Dim:
    return found if _is_whole(found := sympy.cancel(sympy.S(a) / b)) else _opaque(a, b)


# Equal and Where are how TorchScript writes the -1 of `expand`.
_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Abs": abs,
    "Add": operator.add,
    "Cast": operator.pos,
    "Div": _divided,
    "Equal": lambda a, b: 1 if a == b else 0 if sympy.S(a - b).is_nonzero else _opaque(a, b),
    "Mul": operator.mul,
    "Sub": operator.sub,
    "Where": lambda test, a, b: (b, a)[test] if test in (0, 1) else _opaque(test, a, b),
}


class Facts:
    def __init__(self, sizes: Sizes) -> None:
        self.rows: dict[ir.Value, Rows] = {}
        self.derived = sizes
        self._entries: dict[ir.Value, Array] = {}  # Of the tensors that are computed from shapes with rows.

    def counts(self, value: ir.Value | None) -> bool:
        """Whether it has the batch size in it."""
        return value in self._entries and any(map(has_batch, self._entries[value].flat))

    def is_shared(self, value: ir.Value | None) -> bool:
        return value not in self.rows and not self.counts(value)

    def shape(self, value: ir.Value | None) -> Shape:
        shape = self.derived.shape(value)
        if value is None or shape is None:
            raise UnprovedError("has a tensor of unknown rank")
        rows = self.rows.get(value)
        return tuple(rows.size if rows and axis == rows.axis else size for axis, size in enumerate(shape))

    def listed(self, value: ir.Value | None) -> list[Dim]:
        """The entries of a list of sizes. Empty if it is left out."""
        return [] if value is None else list(self._array(value).flat)

    def _array(self, value: ir.Value) -> Array:
        if value in self._entries:
            return self._entries[value]
        shape = self.shape(value)
        expect(value not in self.rows, "takes a size from a request's data")
        expect(is_static(shape) and math.prod(shape) <= _LONGEST_SHAPE, "uses the size of the batch")
        known = self.derived.entries(value)
        return np.array([_opaque() for _ in range(math.prod(shape))], object).reshape(shape) if known is None else known

    def follow_sizes(self, node: ir.Node) -> bool:
        """Whether the node only reads a shape, or computes with one."""
        inputs = edit.inputs_of(node)
        if edit.is_op(node, "Shape", "Size") and inputs[0] in self.rows:
            shape = self.shape(inputs[0])[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
            results = [np.array(shape if node.op_type == "Shape" else math.prod(shape), object)]
        elif not (results := self._computed(node, inputs) or []):
            return False
        self._entries.update(zip(node.outputs, results, strict=True))
        return True

    def _computed(self, node: ir.Node, inputs: list[ir.Value]) -> list[Array] | None:
        if not any(map(self.counts, inputs)):
            return None
        try:
            if edit.is_op(node, *MOVES):
                return evaluate.moved(node, self._array)
            if edit.is_op(node, "ReduceProd") and len(self.shape(inputs[0])) == 1:
                return [np.array(math.prod(self.listed(inputs[0])), object).reshape(self.shape(node.outputs[0]))]
            if edit.is_op(node, *ELEMENTWISE):
                is_exact = node.outputs[0].dtype in (INT32, INT64) or node.op_type == "Equal"
                function = _ARITHMETIC.get(node.op_type, _opaque) if is_exact else _opaque
                return [np.array(np.frompyfunc(function, len(inputs), 1)(*map(self._array, inputs)), object)]
        except UnprovedError:  # It is not a shape, and the rules for tensors judge it.
            pass
        return None
