"""Connected element-wise nodes on integers become one IntegerProgram, which computes in 64 bits on every TensorRT.

That is done for codes, which would be hundreds of layers, and for whatever TensorRT 8 would compute in too few bits.
There, a wide tensor goes from one program to the next as two halves.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, inference, nodes
from trtconv.graph.kinds import INT32, INT64
from trtconv.graph.lowering import integers, steps
from trtconv.graph.lowering.integer_flow import SORTS, IntegerFlow, moved
from trtconv.operators.integers import INPUTS, INTEGER_PROGRAM, MOST_INPUTS

_LEAST_BITWISE = 8  # Fewer such nodes stay standard arithmetic, unless the graph has plugins anyway.
_DIGIT_BITS = 30  # Of the three digits in which a real INT64 tensor reaches a program.


class _Cone(NamedTuple):
    """The steps that lead to a tensor."""

    leaves: frozenset[ir.Value]
    is_wide: bool  # Whether TensorRT 8 would lose bits in it.
    bitwise: int  # Its bitwise nodes, once for each path.


def fuse_integers(model: ir.Model, has_int64: bool) -> None:
    if _Fuser(model, IntegerFlow(model, has_int64), has_int64).run():
        canonicalize.finish(model)
        inference.infer(model)


def _immediate(value: ir.Value) -> int | None:
    array = edit.constant(value)
    return int(array.item()) if array is not None and array.size == 1 else None


class _Fuser:
    def __init__(self, model: ir.Model, flow: IntegerFlow, has_int64: bool) -> None:
        self._model, self._flow, self._has_int64 = model, flow, has_int64
        self._steps = {node.outputs[0]: node for node in flow.steps if node.graph is model.graph}
        self._order = {value: place for place, node in enumerate(model.graph) for value in node.outputs}
        self._least_bitwise = 1 if any(nodes.our_nodes(model)) else _LEAST_BITWISE
        self._cuts = set[ir.Value]()  # Later steps read these from memory.
        self._cones = dict[ir.Value, _Cone]()
        self._digits = dict[ir.Value, list[ir.Value]]()  # As INT32, the lowest first.

    def run(self) -> bool:
        programs = self._plan()
        before = list(self._model.graph)
        for node in before:
            if program := programs.get(node.outputs[0]):
                self._emit(edit.Emitter(node), *program)
            elif node in self._flow.exact and node.outputs[0] not in self._steps and self._is_halved(node.outputs[0]):
                self._move_halves(node)
        for value, maker in [(x, each) for each in before for x in each.outputs if x in self._digits]:
            edit.redirect(emit := edit.Emitter(maker), value, self._joined(emit, value))
        return bool(self._digits)

    def _pays(self, cone: _Cone) -> bool:
        return cone.is_wide or cone.bitwise >= self._least_bitwise

    def _is_halved(self, value: ir.Value) -> bool:
        return not self._has_int64 and self._flow.is_wide(value)

    def _width(self, value: ir.Value) -> int:
        """In inputs of a program."""
        return (3 if self._has_int64 else 2) if self._flow.is_wide(value) else 1

    def _is_exit(self, value: ir.Value) -> bool:
        is_read = any(reader.outputs[0] not in self._steps for reader in value.consumers())
        return is_read or value.is_graph_output() or value in self._cuts

    def _cone_of(self, node: ir.Node) -> _Cone:
        inputs = edit.inputs_of(node)
        inner = [self._cones[x] for x in inputs if x in self._steps and x not in self._cuts]
        own = [x for x in inputs if (x not in self._steps or x in self._cuts) and _immediate(x) is None]
        return _Cone(
            frozenset(own).union(*(cone.leaves for cone in inner)),
            any(map(self._is_halved, (*inputs, *node.outputs))) or any(cone.is_wide for cone in inner),
            min((node.op_type in integers.BITWISE) + sum(cone.bitwise for cone in inner), _LEAST_BITWISE),
        )

    def _find_cones(self) -> None:
        """A step is cut from its inputs if it has too many leaves, or would compute again what a program has stored."""
        for value, node in self._steps.items():
            inner = [x for x in edit.inputs_of(node) if x in self._steps]
            leaves = self._cone_of(node).leaves
            is_full = sum(map(self._width, leaves)) > MOST_INPUTS
            stored = [
                x for x in inner if self._pays(self._cones[x]) and self._is_exit(x) and self._cones[x].leaves != leaves
            ]
            self._cuts.update(inner if is_full else stored)
            self._cones[value] = self._cone_of(node)

    def _plan(self) -> dict[ir.Value, tuple[list[ir.Value], list[ir.Value], list[list[int]]]]:
        """By its first result, each program's results, leaves and steps. Results with the same leaves share one."""
        while True:
            cuts = len(self._cuts)
            self._find_cones()
            if cuts != len(self._cuts):
                continue
            groups = defaultdict(list)
            for value, cone in self._cones.items():
                if self._pays(cone) and self._is_exit(value):
                    groups[cone.leaves, edit.rank_of(value)].append(value)
            programs = {exits[0]: self._compiled(exits, leaves) for (leaves, _), exits in groups.items()}
            if cuts == len(self._cuts):
                return programs

    def _compiled(
        self, exits: list[ir.Value], given: frozenset[ir.Value]
    ) -> tuple[list[ir.Value], list[ir.Value], list[list[int]]]:
        """Adds cuts if the registers are too few."""
        leaves = sorted(given, key=lambda x: (-edit.rank_of(x), self._order.get(x, -1), x.name))
        terms, first = dict[ir.Value, steps.Operand](), 0
        for leaf in leaves:
            terms[leaf] = steps.loaded(first, self._width(leaf), _DIGIT_BITS if self._has_int64 else 32)
            first += self._width(leaf)
        for value, node in self._steps.items():
            if value not in terms and all(x in terms or _immediate(x) is not None for x in edit.inputs_of(node)):
                terms[value] = steps.term_of(node, lambda x: terms[x] if x in terms else _immediate(x) or 0)
        results = [half for value in exits for half in steps.halves(terms[value])[: 1 + self._flow.is_wide(value)]]
        try:
            return exits, leaves, [step.words() for step in steps.assemble(results)]
        except steps.OutOfRegistersError as error:
            self._cuts.update(value for value, term in terms.items() if term in error.live and value in self._steps)
            return exits, leaves, []

    def _digits_of(self, emit: edit.Emitter, value: ir.Value) -> list[ir.Value]:
        """As a program loads them."""
        if not self._flow.is_wide(value):
            return self._digits.get(value) or [emit.cast(value, INT32)]
        if self._has_int64:
            middle = emit("Div", value, 2**_DIGIT_BITS)
            top = emit("Div", middle, 2**_DIGIT_BITS)
            lower = [emit("Sub", x, emit("Mul", up, 2**_DIGIT_BITS)) for x, up in ((value, middle), (middle, top))]
            return [emit.cast(digit, INT32) for digit in (*lower, top)]
        if (array := edit.constant(value)) is None:
            return self._digits[value]
        low = array.astype(np.int32)
        return [emit.constant(low), emit.constant((array - low) >> 32, INT32)]

    def _emit(self, emit: edit.Emitter, exits: list[ir.Value], leaves: list[ir.Value], words: list[list[int]]) -> None:
        digits = [(digit, leaf) for leaf in leaves for digit in self._digits_of(emit, leaf)]
        inputs = [digit if edit.rank_of(leaf) else emit("Reshape", digit, [1]) for digit, leaf in digits]
        rank = edit.rank_of(exits[0])
        if edit.rank_of(leaves[0]) < rank:
            inputs[0] = emit("Expand", inputs[0], [1] * rank)
        place = 0
        for leaf in leaves:  # The first input must have the result's shape.
            if leaf is not leaves[0] and not _covers(leaves[0], leaf):
                inputs[0] = emit("Expand", inputs[0], emit("Shape", inputs[place]))
            place += self._width(leaf)
        widths = [1 + self._flow.is_wide(value) for value in exits]
        ports = dict(zip(INPUTS, inputs, strict=False))
        node = nodes.emit_node(emit, INTEGER_PROGRAM, steps=emit.constant(words, INT32), results=sum(widths), **ports)
        node.outputs[0].dtype, numbers = INT32, iter(range(sum(widths)))
        for value, width in zip(exits, widths, strict=True):
            parts = [emit("Gather", node.outputs[0], next(numbers)) for _ in range(width)]
            self._keep(value, parts if rank else [emit("Reshape", part, np.zeros(0, np.int64)) for part in parts])

    def _keep(self, value: ir.Value, digits: Sequence[ir.Value]) -> None:
        for digit in digits:
            digit.dtype, digit.shape = INT32, value.shape
        self._digits[value] = list(digits)

    def _move_halves(self, node: ir.Node) -> None:
        emit, sources = edit.Emitter(node), moved(node)
        if edit.is_op(node, *SORTS):
            with nodes.at_layer(node):
                raise Error("TensorRT 8 has no integers of 64 bits, and this sort cannot be written without them.")
        emit.metadata, halves = dict(node.metadata_props), []
        for source in sources:
            low, *high = self._digits_of(emit, source)
            halves.append((low, *(high or [emit("Sub", low, low)])))
        others, attributes = node.inputs[len(sources) :], dict(node.attributes)
        copies = [
            emit.node(node.op_type, [*part, *others], attributes, len(node.outputs))
            for part in zip(*halves, strict=True)
        ]
        for value, *digits in zip(node.outputs, *(copy.outputs for copy in copies), strict=True):
            self._keep(value, digits)

    def _joined(self, emit: edit.Emitter, value: ir.Value) -> ir.Value:
        """In its own type. TensorRT 8 gets the lower half, for which `narrowing` has set flags."""
        low, *high = self._digits[value]
        result = emit.cast(low, value.dtype or INT64)
        if high and self._has_int64:  # No constant is wider than 32 bits.
            result = emit("Add", emit("Mul", emit("Mul", emit.cast(high[0], INT64), 2**16), 2**16), result)
        result.shape = value.shape
        return result


def _covers(whole: ir.Value, part: ir.Value) -> bool:
    pairs = zip((edit.shape_of(whole) or ())[::-1], (edit.shape_of(part) or ())[::-1], strict=False)
    return all(own in (1, size) or (isinstance(size, int) and size > 1) for size, own in pairs)
