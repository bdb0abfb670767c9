"""The sizes that follow from a graph's inputs and nodes alone, whatever the file says of them.

ONNX's inference gives each dynamic size that a node changes a new name. This goes further: sizes that are the same
function of one size get one name, and a shape that the graph computes keeps those of its entries that are known.
"""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from trtconv.arrays import Array
from trtconv.graph import canonicalize, edit, inference, nodes
from trtconv.graph.folding import evaluate
from trtconv.graph.folding.scaling import Scaling, scalings
from trtconv.operators.spec import DOMAIN

Size = int | str | None

_LONGEST_SHAPE = 64
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
# Some opsets infer no shape for these.
_INFERRED_AS = {"GreaterOrEqual": "Greater", "LessOrEqual": "Less"}
_SAME_SHAPE = ("GroupNormalization", "MeanVarianceNormalization")


class Origin(NamedTuple):
    """A size that grows with an input's axis, at this rate."""

    axis: str
    rate: Fraction


def sizes_of(value: ir.Value | None) -> list[Size] | None:
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) else size.value for size in value.shape]


def inner_values(model: ir.Model) -> list[ir.Value]:
    """All whose shapes follow from others'."""
    arguments = [value for graph in model.graph.subgraphs() for value in graph.inputs]
    return [*(value for node in edit.walk(model) for value in node.outputs), *arguments]


class Sizes:
    """Forgets the shapes inside a model. `visit` each node in order to work them out."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        for value in inner_values(model):
            value.shape = None
        canonicalize.make_names_unique(model)  # ONNX's inference goes by name.
        inference.register_schemas()
        if any(nodes.our_nodes(model)):
            model.opset_imports[DOMAIN] = 1
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
        free = [size for value in model.graph.inputs for size in sizes_of(value) or () if isinstance(size, str)]
        self.origins = {name: Origin(name, Fraction(1)) for name in free}
        self._meanings: dict[Size, int | str] = {name: name for name in free}  # Of each name met so far.
        self._scaled: dict[tuple[str, Scaling], int | str] = {}
        self._entries: dict[ir.Value, Array] = {}
        self._multiples: dict[str, tuple[str, int]] = {}  # As the batch times the heads.

    def entries(self, value: ir.Value | None) -> Array | None:
        """A short tensor of integers as an array of sizes: numbers, names of axes, and None for what is unknown."""
        if value is None or value in self._entries:
            return None if value is None else self._entries[value]
        if value.dtype not in _INTEGERS or value.shape is None or not value.shape.is_static():
            return None
        if not 0 <= math.prod(value.shape.numpy()) <= _LONGEST_SHAPE or min(value.shape.numpy(), default=0) < 0:
            return None
        array = edit.constant(value)
        return np.full(value.shape.numpy(), None) if array is None else array.astype(object)

    def scaled(self, size: Size, scaling: Scaling) -> Size:
        """None for a dynamic size that no node visited so far has scaled in this way."""
        if isinstance(size, int):
            return math.floor(size * scaling.rate + scaling.shift)
        return size if size is None or scaling == Scaling() else self._scaled.get((size, scaling))

    def visit(self, node: ir.Node) -> None:
        if not all(value.shape is not None and value.shape.is_static() for value in node.outputs):
            inferred, rules = self.infer(node) or {}, scalings(node)
            inferred |= self._through_subgraphs(node)
            source = sizes_of(edit.input_at(node, 0)) or []
            for value in node.outputs:
                found = _best(inferred.get(value), self._from_shape_input(node))
                keys = {
                    axis: (size, rules[axis])
                    for axis, size in enumerate(source)
                    if axis in rules and isinstance(size, str)
                }
                self._settle(value, found, keys)
        self._follow_entries(node)

    def infer(self, node: ir.Node) -> dict[ir.Value, list[Size] | None] | None:
        """ONNX's inference for one node, which also gives the outputs their types. None if it finds fault."""
        inputs = edit.inputs_of(node)
        if edit.is_op(node, *_SAME_SHAPE) and inputs:
            return {value: sizes_of(inputs[0]) for value in node.outputs}
        if edit.subgraphs(node) or any(value.type is None for value in inputs):
            return None
        proto = ir.serde.serialize_node(node)
        proto.op_type = _INFERRED_AS.get(node.op_type, node.op_type)
        # The tensors' own names may repeat while a graph is being rewritten.
        names = {value: str(index) for index, value in enumerate((*inputs, *node.outputs))}
        proto.input[:] = ["" if value is None else names[value] for value in node.inputs]
        proto.output[:] = [names[value] for value in node.outputs]
        types = {names[value]: ir.serde.serialize_value(value).type for value in inputs}
        data = {
            names[value]: ir.serde.serialize_tensor(ir.tensor(array))
            for value in inputs
            if value.const_value is not None and value.const_value.size <= _LONGEST_SHAPE
            if (array := edit.constant(value)) is not None and array.dtype.kind in "biuf"
        }
        try:
            schema = onnx.defs.get_schema(proto.op_type, self._model.opset_imports.get(node.domain, 1), node.domain)
            found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        except Exception:  # Its exceptions have no common base.
            return None
        results = {}
        for value in node.outputs:
            if names[value] in found:
                value.type = value.type or ir.serde.deserialize_type_proto_for_type(found[names[value]])
                results[value] = sizes_of(
                    ir.Value(shape=ir.serde.deserialize_type_proto_for_shape(found[names[value]]))
                )
        return results

    def _through_subgraphs(self, node: ir.Node) -> dict[ir.Value, list[Size] | None]:
        """What both branches of an If agree on, and what a Loop's body keeps from turn to turn."""
        graphs = list(edit.subgraphs(node).values())
        if edit.is_op(node, "If") and len(graphs) == 2:
            for each in (*graphs[0], *graphs[1]):
                self.visit(each)
            results = zip(node.outputs, *(graph.outputs for graph in graphs), strict=False)
            return {value: _common(sizes_of(one), sizes_of(other)) for value, one, other in results}
        if (
            not edit.is_op(node, "Loop")
            or len(graphs) != 1
            or any(edit.is_op(n, "Loop") for n in graphs[0].all_nodes())
        ):
            return {}
        body, assumed = graphs[0], [sizes_of(value) for value in node.inputs[2:]]
        if not len(assumed) == len(body.inputs) - 2 < len(body.outputs):
            return {}
        before = {value: value.shape for each in body.all_nodes() for value in each.outputs}
        while True:  # Each turn gives up an assumption, or is the last.
            trial = copy.copy(self)
            trial._meanings, trial._scaled, trial._entries = (
                dict(self._meanings),
                dict(self._scaled),
                dict(self._entries),
            )
            trial.origins = dict(self.origins)
            for value, sizes in zip(body.inputs[2:], assumed, strict=True):
                value.shape = None if sizes is None else ir.Shape(sizes)
            for each in body:
                trial.visit(each)
            kept = [_common(sizes, sizes_of(value)) for sizes, value in zip(assumed, body.outputs[1:], strict=False)]
            for value, shape in before.items():
                value.shape = shape
            if kept == assumed:
                return dict(zip(node.outputs, kept, strict=False))
            assumed = kept

    def _settle(self, value: ir.Value, found: list[Size] | None, keys: dict[int, tuple[str, Scaling]]) -> None:
        earlier = sizes_of(value)
        if found is None or (earlier is not None and len(earlier) != len(found)):
            found = None if earlier is None else [None] * len(earlier)
        if found is None:
            return
        sizes = []
        for axis, (old, new) in enumerate(zip(earlier or found, found, strict=True)):
            key = keys.get(axis)
            if key and not isinstance(new, int):
                new = self.scaled(*key)
            size = _best([old if isinstance(old, int) else None], [new], [self._meanings.get(old)])
            settled = size[0] if size and size[0] is not None else self._new_name(f"{value.name}_axis{axis}")
            if isinstance(old, str):
                self._meanings.setdefault(old, settled)
            if key:
                self._scaled.setdefault(key, settled)
                if isinstance(settled, str) and (origin := self.origins.get(key[0])):
                    self.origins.setdefault(settled, origin._replace(rate=origin.rate * key[1].rate))
            sizes.append(settled)
        value.shape = ir.Shape(sizes)

    def _new_name(self, name: str) -> str:
        while name in self._meanings:
            name += "_"
        self._meanings[name] = name
        return name

    def _from_shape_input(self, node: ir.Node) -> list[Size] | None:
        """The output's shape, for a node that takes it as a tensor."""
        index = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3}.get(node.op_type)
        entries = self.entries(edit.input_at(node, index)) if index is not None and not node.domain else None
        if entries is None or entries.ndim != 1:
            return None
        target, source = list(entries), sizes_of(node.inputs[0])
        if node.op_type == "Reshape":
            return self._reshaped(source, target, not node.attributes.get_int("allowzero", 0))
        if node.op_type == "Expand":
            return None if source is None else _broadcast(source, target)
        stretches = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
        return target if stretches and "axes" not in node.attributes else None

    def _factors(self, sizes: Sequence[Size]) -> tuple[Counter[str], int]:
        pairs = [self._multiples.get(size, (size, 1)) for size in sizes if isinstance(size, str)]
        numbers = (*(size for size in sizes if isinstance(size, int)), *(factor for _, factor in pairs))
        return Counter(name for name, _ in pairs), math.prod(numbers)

    def _product(self, sizes: Sequence[Size]) -> Size:
        """None unless it is a number, or a positive multiple of one dynamic size."""
        names, factor = self._factors(sizes)
        if None in sizes or names.total() > 1 or abs(factor) >= 2**31 or (names and factor < 1):
            return None
        if not names or factor == 1:
            return next(iter(names), factor)
        wanted = next(iter(names)), factor
        name = next((name for name, multiple in self._multiples.items() if multiple == wanted), None)
        name = name or self._new_name(f"{wanted[0]}_times_{factor}")
        self._multiples[name] = wanted
        return name

    def _reshaped(self, source: list[Size] | None, target: list[Size], zero_copies: bool) -> list[Size]:
        sizes = [
            (source[axis] if source and axis < len(source) else None) if size == 0 and zero_copies else size
            for axis, size in enumerate(target)
        ]
        rest: Size = None
        if source is not None and sizes.count(-1) == 1 and None not in (*source, *sizes):
            (had, total), (has, used) = self._factors(source), self._factors(sizes)
            if used < 0 and not total % used and not has - had:
                rest = self._product([*(had - has).elements(), total // -used])
        return [rest if isinstance(size, int) and size < 0 else size for size in sizes]

    def _follow_entries(self, node: ir.Node) -> None:
        source, results = edit.input_at(node, 0), None
        if edit.is_op(node, "Shape") and (sizes := sizes_of(source)) is not None:
            results = [np.array(sizes[node.attributes.get_int("start", 0) : node.attributes.get_int("end")], object)]
        elif edit.is_op(node, "Size") and (sizes := sizes_of(source)) is not None:
            numbers = [size for size in sizes if isinstance(size, int)]
            results = [np.array(math.prod(numbers) if numbers == sizes else None, object)]
        elif edit.is_op(node, "Cast") and source in self._entries:
            fits = all(abs(size) < 2**31 for size in self._entries[source].flat if isinstance(size, int))
            results = [self._entries[source]] if fits and node.attributes.get_int("to") in _INTEGERS else None
        elif edit.is_op(node, "Mul") and self._entries.keys() & set(node.inputs):
            factors = [self.entries(value) for value in node.inputs]
            if all(factor is not None for factor in factors):
                results = [np.array(np.frompyfunc(lambda *pair: self._product(pair), 2, 1)(*factors), object)]
        elif edit.is_op(node, *evaluate.MOVES) and all(self.entries(value) is not None for value in node.outputs):
            moved = len(node.inputs) if node.op_type == "Concat" else 1
            arrays = [self.entries(value) for value in node.inputs[:moved]]
            arrays += [edit.constant(value) for value in node.inputs[moved:]]
            if all(array is not None or value is None for array, value in zip(arrays, node.inputs, strict=True)):
                results = evaluate.evaluate(node, arrays)
        for value, result in zip(node.outputs, results or (), strict=False):
            if sizes_of(value) == list(result.shape):
                self._entries[value] = result.astype(object)


def _best(*shapes: list[Size] | None) -> list[Size] | None:
    """For each axis a number if any of them has one, and else the first name."""
    given = [shape for shape in shapes if shape is not None]
    if len({len(shape) for shape in given}) != 1:
        return None
    axes = zip(*given, strict=True)
    return [min(sizes, key=lambda size: (not isinstance(size, int), size is None)) for sizes in axes]


def _common(a: list[Size] | None, b: list[Size] | None) -> list[Size] | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return [one if one == other else None for one, other in zip(a, b, strict=True)]


def _broadcast(a: list[Size], b: list[Size]) -> list[Size]:
    rank, result = max(len(a), len(b)), list[Size]()
    for pair in zip([1] * (rank - len(a)) + a, [1] * (rank - len(b)) + b, strict=True):
        sizes = set(pair) - {1} or {1}
        result.append(sizes.pop() if len(sizes) == 1 else next((size for size in sizes if isinstance(size, int)), None))
    return result
