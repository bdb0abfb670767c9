"""Writes nodes with the padding of their inputs in mind."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from trtconv.errors import Error
from trtconv.graph import edit, nodes
from trtconv.graph.kinds import FLOATS, INT32, INT64
from trtconv.graph.rows import ranges
from trtconv.graph.rows.sizes import RowSizes
from trtconv.operators.shapes import Dim, Shape, is_static
from trtconv.operators.spec import Operator
from trtconv.signature import OVERFLOW_SUFFIX, SIZE_SUFFIX

# In the metadata of a node that sees all rows on purpose. It is stored, so that a file is rewritten only once.
SEES_PADDING = "trtconv.sees_padding"
CAPACITY = "trtconv_capacity"  # In the metadata of a standard node: the most rows that the user allows it.
LARGEST = 2**27  # No capacity is larger.
_LONGEST_SIZE = 24  # In parts of an expression.
_FUNCTIONS = {sympy.Add: "Add", sympy.Mul: "Mul", sympy.Min: "Min", sympy.Max: "Max"}

# What stands for each of a node's outputs, with its shape stated. None if the rule does not serve this node.
Results = Sequence[ir.Value] | None


class UnboundedError(Error):
    """Nothing in the graph limits a size that depends on the data."""


@dataclass
class Shared:
    """What the emitters of one graph have in common."""

    sizes: RowSizes
    is_for_engine: bool
    made: dict[tuple[object, ...], ir.Value] = field(default_factory=dict)
    aliases: dict[object, Dim] = field(default_factory=dict)  # The symbol that stands for an expression.


def extreme(dtype: ir.DataType | None, largest: bool) -> float:
    if dtype in FLOATS:
        return math.inf if largest else -math.inf
    whole = ranges.between(-(2**63), 2**63 - 1) if dtype == INT64 else ranges.of_type(dtype)
    return int(whole[largest])


def add_output(model: ir.Model, name: str, number: ir.Value) -> None:
    """A count or a flag, unless the model has it already."""
    if number.graph is not model.graph:
        raise Error(f"'{name}': a layer that can run out of rows or frames cannot be inside a condition or a loop.")
    if name not in {value.name for value in model.graph.outputs}:
        copy = edit.Emitter(model.graph)("Identity", number)
        copy.name, copy.shape = name, ir.Shape([1])
        model.graph.outputs.append(copy)


class RowEmitter(edit.Emitter):
    """A call adds a node that sees padding. `rowwise` adds one through which a later reader follows counts as usual.

    Attributes:
        flags: By the suffix of its output, a number that is not zero if what was assumed does not hold.
    """

    def __init__(self, place: ir.Node | ir.Graph, shared: Shared) -> None:
        super().__init__(place)
        self.shared, self.sizes, self.rowwise = shared, shared.sizes, edit.Emitter(place)
        self.flags: dict[str, ir.Value] = {}
        marks = place.metadata_props if isinstance(place, ir.Node) else {}
        self.allowed = int(marks[CAPACITY]) if marks.get(CAPACITY, "").isdecimal() else None
        kept = marks.keys() - {SEES_PADDING}  # Such as those that keep it in FP32.
        self.rowwise.metadata = {key: marks[key] for key in sorted(kept) if key.startswith("trtconv.")}
        self.metadata = self.rowwise.metadata | {SEES_PADDING: "1"}

    def ours(self, operator: Operator, **arguments: Any) -> list[ir.Value]:
        outputs = list(nodes.emit_node(self.rowwise, operator, **arguments).outputs)
        for value in outputs:
            value.dtype = arguments["base"].dtype if "base" in arguments else INT32
        for port, value in zip(operator.outputs, outputs, strict=True):
            value.shape = ir.Shape([1]) if operator.counts_rows and not port.rows else None
        return outputs

    def _once(self, make: Callable[[], ir.Value], *key: object) -> ir.Value:
        if (self.graph, *key) not in self.shared.made:
            self.shared.made[(self.graph, *key)] = make()
        return self.shared.made[(self.graph, *key)]

    def shape(self, value: ir.Value) -> Shape:
        if (shape := self.sizes.shape(value)) is None:
            raise Error(f"the rank of '{value.name}' cannot be worked out. Add its shape to the file's value_info.")
        return shape

    def entries(self, value: ir.Value | None) -> list[Dim]:
        """Of a list of sizes."""
        if (entries := self.sizes.entries(value)) is None:
            raise Error("it takes a list of sizes whose length is not known.")
        return [*map(self.sizes.simplified, entries.flat)]

    def resized(self, result: ir.Value, x: ir.Value, axis: int, size: Dim) -> ir.Value:
        """States that `result` has elements of `x`, and its shape but for one axis."""
        shape = self.shape(x)
        return self.sizes.state(result, (*shape[:axis], size, *shape[axis + 1 :]), x)

    def number(self, size: Dim, dtype: ir.DataType = INT32) -> ir.Value:
        """As a list of one."""
        size = sympy.S(size)
        if size.is_Integer:
            return self.constant([int(size)], dtype)
        source = self.sizes.sources.get(size)
        if source and not source.is_axis and source.value.dtype == dtype and edit.shape_of(source.value) == (1,):
            return source.value
        if dtype != INT64:
            return self._once(lambda: self.cast(self.number(size, INT64), dtype), size, dtype)
        return self._once(lambda: self._computed(size), size, dtype)

    def _computed(self, size: Dim) -> ir.Value:
        if source := self.sizes.sources.get(size):
            listed = self("Shape", source.value) if source.is_axis else self("Reshape", source.value, [-1])
            return self.cast(self("Gather", listed, [source.place]), INT64)
        if size.func is sympy.floor:
            above, below = sympy.fraction(sympy.together(size.args[0]))
            a, b = self.number(above, INT64), self.number(below, INT64)
            return self("Div", a if above.is_nonnegative else self("Sub", a, self("Mod", a, b)), b)
        if size.is_Pow and size.exp.is_Integer and size.exp > 1:
            return self("Mul", self.number(size.base, INT64), self.number(size / size.base, INT64))
        if size.func not in _FUNCTIONS:
            raise Error("it needs a size that cannot be worked out here.")
        parts = (self.number(part, INT64) for part in size.args)
        return functools.reduce(functools.partial(self, _FUNCTIONS[size.func]), parts)

    def scalar(self, size: Dim, dtype: ir.DataType = INT32) -> ir.Value:
        if is_static([size := self.sizes.simplified(size)]):
            return self.constant(size, dtype)
        return self._once(lambda: self("Reshape", self.number(size, dtype), np.zeros(0, np.int64)), size, dtype, ())

    def vector(self, sizes: Sequence[Dim], dtype: ir.DataType = INT64) -> ir.Value:
        if is_static(sizes := [*map(self.sizes.simplified, sizes)]):
            return self.constant(sizes, dtype)
        return self("Concat", *(self.number(size, dtype) for size in sizes), axis=0)

    def stored(self, shape: Sequence[Dim]) -> Shape:
        return tuple(map(self.sizes.capacity, shape))

    def count(self, size: Dim) -> ir.Value | None:
        """For one of our nodes. None if all rows are real."""
        if not self.sizes.varies(size):
            return None
        self.sizes.name_count(count := self.number(size), size)
        return count

    def count_of(self, value: ir.Value) -> ir.Value | None:
        axis = self.sizes.axis(value)
        return None if axis is None else self.count(self.shape(value)[axis])

    def flag(self, suffix: str, number: ir.Value) -> None:
        self.flags[suffix] = self("Max", self.flags[suffix], number) if suffix in self.flags else number

    def forbid(self, suffix: str, broken: ir.Value) -> None:
        """Raises a flag if any element is true."""
        listed = self("Reshape", self.cast(broken, INT32), [-1])
        self.flag(suffix, self("ReduceMax", self("Concat", listed, np.zeros(1, np.int32), axis=0)))

    def require_zero(self, size: Dim) -> None:
        if sympy.expand(size) != 0:
            self.flag(SIZE_SUFFIX, self.cast(self("Not", self("Equal", self.number(size, INT64), [0])), INT32))

    def length(self, size: Dim) -> Dim:
        """A size that a node is given, for which a negative one is an error."""
        self.require_zero(self.sizes.smaller(size, 0))
        return self.sizes.larger(size, 0)

    def bounded(self, size: Dim) -> Dim:
        """The same size in a form that has a capacity, and that stays short."""
        sizes, aliases = self.sizes, self.shared.aliases
        if not sizes.varies(size) or size in aliases:
            return aliases.get(size, sizes.simplified(size))
        most = sizes.limits(size).high
        if most.is_infinite or (most.is_Rational and most > LARGEST):
            if self.allowed is None:
                raise UnboundedError(f"nothing limits its size. Give it a capacity, as `--capacity {self.prefix}=N`.")
            aliases[size] = self.limited(self.number(size), self.allowed)
        elif ranges.is_longer(size, _LONGEST_SIZE):
            aliases[size] = sizes.new_count(self.number(size), sizes.capacity(size))
        return aliases.get(size, sizes.simplified(size))

    def limited(self, count: ir.Value, capacity: Dim) -> Dim:
        """A new size, for which more than this capacity is an overflow."""
        most = self.number(capacity)
        self.flag(OVERFLOW_SUFFIX, self("Where", self("Greater", count, most), count, np.zeros(1, np.int32)))
        return self.sizes.new_count(self("Min", count, most), capacity)

    def common(self, given: Sequence[Dim], broadcasts: bool) -> Dim:
        """The size of an axis that several tensors share."""
        return functools.reduce(functools.partial(self._shared_size, broadcasts=broadcasts), given)

    def _shared_size(self, a: Dim, b: Dim, broadcasts: bool) -> Dim:
        sizes, aliases = self.sizes, self.shared.aliases
        for one, other in ((a, b), (b, a)):
            if one == other or (broadcasts and (other == 1 or (one, other) in aliases)) or sizes.stands_for(other, one):
                return one
        if sizes.is_given(a) and sizes.is_given(b):
            raise Error("it joins sparse tensors whose numbers of real rows can differ.")
        a, b = (b, a) if isinstance(b, int) or sizes.limits(a).high.is_infinite else (a, b)
        if not broadcasts or sizes.limits(b).high.is_infinite or not (sizes.varies(a) or sizes.varies(b)):
            self.require_zero(a - b)
            return a
        fits = [self("Equal", self.number(one), self.number(other)) for one, other in ((a, 1), (b, 1), (a, b))]
        self.flag(SIZE_SUFFIX, self.cast(self("Not", self("Or", self("Or", *fits[:2]), fits[2])), INT32))
        if isinstance(a, int):
            return a
        count = self("Where", fits[0], self.number(b), self.number(a))
        size = sizes.new_count(count, sizes.larger(*self.stored([a, b])))
        aliases.update({(size, a): size, (size, b): size})
        return size

    def positions(self, size: Dim) -> ir.Value:
        """0, 1, 2 and so on, up to the capacity of this size."""
        capacity = self.sizes.capacity(size)
        return self._once(lambda: self("Range", np.int32(0), self.scalar(capacity), np.int32(1)), "range", capacity)

    def along(self, vector: ir.Value, axis: int, rank: int) -> ir.Value:
        return self("Reshape", vector, [-1 if each == axis else 1 for each in range(rank)]) if rank > 1 else vector

    def is_real(self, size: Dim) -> ir.Value:
        return self._once(lambda: self("Less", self.positions(size), self.number(size)), "real", size)

    def cleared(self, x: ir.Value, fill: float) -> ir.Value:
        """With `fill` in its padding, if it has any."""
        if (axis := self.sizes.axis(x)) is None:
            return x
        shape = self.shape(x)
        real = self.along(self.is_real(shape[axis]), axis, len(shape))
        return self.sizes.state(
            self("Where", real, x, self.constant(np.full([1] * len(shape), fill), x.dtype)), shape, x
        )

    def clamped(self, index: ir.Value, size: Dim) -> ir.Value:
        return self("Max", self("Min", index, self.scalar(size - 1)), np.int32(0))

    def picked(self, x: ir.Value, axis: int, index: ir.Value, size: Dim) -> ir.Value:
        """`size` rows of `x`, by an index for each of their positions. An index past an end picks that end."""
        index = self.clamped(index, self.shape(x)[axis])
        return self.resized(self("Gather", x, index, axis=axis), x, axis, size)

    def fitted(self, x: ir.Value, axis: int, size: Dim) -> ir.Value:
        """The first `size` rows of `x`. Its last one stands for any that it lacks."""
        own = self.shape(x)[axis]
        if own == size or self.sizes.stands_for(own, size):
            return x
        return self.picked(x, axis, self.positions(size), size)
