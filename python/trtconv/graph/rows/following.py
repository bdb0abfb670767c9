"""Follows each count from the node that makes it to every consumer of its rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir
import sympy

from trtconv.errors import Error
from trtconv.graph import edit, nodes
from trtconv.graph.folding import axes
from trtconv.graph.folding.sizes import inner_values
from trtconv.graph.nodes import COUNTED, MARKER_DOMAIN
from trtconv.graph.rows import boxes, indexing, mixing, selecting, shaping
from trtconv.graph.rows.padding import SEES_PADDING, Results, RowEmitter, Shared, UnboundedError, add_output
from trtconv.graph.rows.sizes import RowSizes
from trtconv.operators import serialised, sparse
from trtconv.operators.shapes import Dim
from trtconv.operators.spec import Operator, RowCount
from trtconv.signature import COUNT_SUFFIX

PLACE = "trtconv.place"  # In a node's `meta` during an export: the user's line, to put under a message.
SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")

_TRANSPOSED = "it takes the columns of a sparse tensor for its rows."
_MIXES = (
    "it mixes the rows of a sparse tensor, which in an engine has padding rows after the real ones. Make the tensor "
    "dense first, or do this step on the engine's outputs."
)
# Their outputs are as long as their inputs, so those may be padded once more for an engine.
_ROW_FOR_ROW = (
    sparse.SCATTER_ROWS,
    sparse.SELECT_ROWS,
    sparse.UNIQUE_ROWS,
    serialised.SORT_ROWS,
    serialised.PATCH_ATTENTION,
)
_RULES = shaping.RULES | selecting.RULES | indexing.RULES | mixing.RULES


class Rows(NamedTuple):
    count: ir.Value  # type: ignore[assignment]
    axis: int


class Follower:
    """Gives each node a form in which no padding reaches a real row, or refuses it. `close` it afterwards.

    In a portable model, the counts are those of sparse tensors. For an engine, those are settled, and the counts are
    those of the standard nodes that are `wanted`.

    Attributes:
        readers: The standard nodes that read padded rows.
    """

    def __init__(self, model: ir.Model, wanted: Callable[[ir.Node], bool], is_for_engine: bool = False) -> None:
        self._model, self._wanted = model, wanted
        self._stated = {value: value.shape for value in (*model.graph.inputs, *inner_values(model))}
        self._nodes = {node: node.inputs for node in edit.walk(model)}
        self._declared = {} if is_for_engine else _declared_counts(model)
        axes.name_dynamic_axes(model, anew=True)
        self.sizes, self.readers = RowSizes(model), list[ir.Node]()
        self.shared = Shared(self.sizes, is_for_engine)
        for value in model.graph.inputs:
            self._declare(value)
        for node in self._nodes:
            try:
                with nodes.at_layer(node):
                    self._follow(node)
            except Error as error:
                raise Error(f"{error}{node.meta.get(PLACE, '')}") from None
        for node in self._nodes:
            if any(self.is_padded(value) for graph in edit.subgraphs(node).values() for value in graph.outputs):
                with nodes.at_layer(node):
                    raise Error("rows whose number depends on the data cannot leave a condition or a loop.")

    def is_padded(self, value: ir.Value | None) -> bool:
        return self.sizes.axis(value) is not None

    def count_outputs(self) -> None:
        for value in [value for value in self._model.graph.outputs if self.is_padded(value)]:
            if self.sizes.axis(value):
                raise Error(
                    f"the output '{value.name}' must have the rows whose number depends on the data on its first axis."
                )
            count = RowEmitter(self._model.graph, self.shared).count_of(value)
            add_output(self._model, f"{value.name}{COUNT_SUFFIX}", count or value)

    def close(self) -> bool:
        """Gives the tensors their stored shapes, as far as they are known. True if they must be inferred again."""
        now = {node: node.inputs for node in edit.walk(self._model) if not edit.is_op(node, "Identity")}
        changed = any(self._nodes.get(node) != inputs and not nodes.operator_of(node) for node, inputs in now.items())
        for value in inner_values(self._model):
            if value in self._stated and not (changed and self.is_padded(value)):
                value.shape = self._stated[value]
            elif value.shape is not None:
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
        for value in self._model.graph.inputs:
            value.shape = self._stated[value]
        return changed

    def _declare(self, value: ir.Value) -> None:
        if value in self._declared and not self.is_padded(value):
            self._count(value, self._declared[value], 0)

    def _count(self, value: ir.Value, count: ir.Value, axis: int) -> None:
        if shape := self.sizes.shape(value):
            self.sizes.state(value, (*shape[:axis], self.sizes.given_count(count, value, axis), *shape[axis + 1 :]))

    def _follow(self, node: ir.Node) -> None:
        sizes, emit = self.sizes, RowEmitter(node, self.shared)
        is_padded = any(map(self.is_padded, node.inputs[: 1 if edit.is_op(node, "CastLike") else None]))
        for value in node.outputs:  # A file's names of sizes are not trusted, nor a capacity that it spells out.
            if value.shape is not None:
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
                value.shape = ir.Shape([None] * len(value.shape)) if is_padded and _is_inferred(node) else value.shape
        sizes.visit(node)
        given = [entry for value in shaping.size_inputs(node) for entry in self._entries(value) if sizes.varies(entry)]
        results: Results = None
        if SEES_PADDING in node.metadata_props and not self.shared.is_for_engine:
            results = self._of_rewritten(node)
        elif not self.shared.is_for_engine and (node.domain == MARKER_DOMAIN or counts_rows(node)):
            results = self._of_sparse_node(node, emit)
        elif is_padded or self._wanted(node) or any(sizes.counts & entry.free_symbols for entry in given):
            results = self._rewrite(node, emit, is_padded, given)
        if results is None:
            results, emit.flags = node.outputs, {}
            for value in results:
                sizes.unpad(value, bool(given) or edit.is_op(node, *SELECTING))
        results = self._replace(node, list(results), emit)
        for value in results:
            self._declare(value)
        sizes.follow_values(node, results)
        for suffix, flag in emit.flags.items():
            add_output(self._model, f"{node.name}{suffix}", flag)

    def _entries(self, value: ir.Value) -> list[Dim]:
        entries = self.sizes.entries(value)
        return [] if entries is None else list(entries.flat)

    def _rewrite(self, node: ir.Node, emit: RowEmitter, is_padded: bool, given: list[Dim]) -> Results:
        """None for a node that stays as it is, since it has no padded input."""
        if edit.is_op(node, "Shape", "Size"):
            shape = emit.shape(edit.inputs_of(node)[0])
            part = shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
            real = emit.vector(part) if node.op_type == "Shape" else emit.scalar(math.prod(shape), ir.DataType.INT64)
            return [self.sizes.state(emit("Identity", real), emit.shape(node.outputs[0]))]
        if (operator := nodes.operator_of(node)) in _ROW_FOR_ROW and operator and is_padded:
            _give_counts(node, operator, emit)
            return node.outputs
        if operator is serialised.FLOAT_KEYS:
            return [self.sizes.state(node.outputs[0], emit.shape(edit.inputs_of(node)[0]))]
        if not is_padded and not given and node.op_type in shaping.RULES:
            return None
        rule = _RULES.get(node.op_type) if node.domain == edit.STANDARD else None
        rule = boxes.count_boxes if operator in boxes.OPERATORS else rule
        first, second = (mixing.apart, rule) if node.op_type.startswith("Scatter") else (rule, mixing.apart)
        try:
            results = first(node, emit) if first else None
        except UnboundedError:
            if is_padded:
                raise
            return None
        if results is None and second and not given:
            results = second(node, emit)
        if results is None and is_padded:
            raise Error(
                "it takes no count, and would mix the padding with the real rows."
                if self.shared.is_for_engine
                else _MIXES
            )
        if results and is_padded:
            emit.shape(results[0])  # Without a shape, its padding would be forgotten.
            self.readers.append(node)
        return results

    def _replace(self, node: ir.Node, results: list[ir.Value], emit: RowEmitter) -> list[ir.Value]:
        """The node stays, unused, since the sizes of later ones may be read from what it was made of."""
        for index, (old, new) in enumerate(zip(node.outputs, results, strict=False)):
            if new is not old:
                copy = results[index] = self.sizes.state(emit.rowwise("Identity", new), emit.shape(new), new)
                copy.name, old.name = old.name, f"{old.name}/replaced"
                copy.type, old.shape = old.type or new.type, copy.shape
                old.replace_all_uses_with(copy, replace_graph_outputs=True)
                if old in self._declared:
                    self._declared[copy] = self._declared[old]
                self._declared = {key: copy if count is old else count for key, count in self._declared.items()}
        return results

    def _of_rewritten(self, node: ir.Node) -> Results:
        """A gather has the rows of its indices, and a scatter those of its base. Any other result counts as whole."""
        sizes, result = self.sizes, node.outputs[0]
        source = node.inputs[int("Gather" in node.op_type)] if node.op_type.startswith(("Gather", "Scatter")) else None
        for value in node.outputs:
            sizes.unpad(value, is_loose=False)
            sizes.forget_entries(value)
        if (axis := sizes.axis(source)) is not None and (shape := sizes.shape(result)):
            size = (sizes.shape(source) or ())[axis]
            axis += node.attributes.get_int("axis", 0) % edit.rank_of(node.inputs[0]) if node.op_type == "Gather" else 0
            sizes.state(result, (*shape[:axis], size, *shape[axis + 1 :]))
        return node.outputs

    def _of_sparse_node(self, node: ir.Node, emit: RowEmitter) -> Results:
        if (operator := nodes.operator_of(node)) is None:  # A marker.
            if self.sizes.axis(node.inputs[0]):
                raise Error(_TRANSPOSED)
            if node.op_type == COUNTED:
                self._count(node.outputs[0], edit.inputs_of(node)[1], 0)
            return node.outputs
        _give_counts(node, operator, emit)
        made = dict(zip(operator.outputs, node.outputs, strict=False))
        values = {port.name: nodes.get_input(node, port.name) for port in operator.inputs}
        values |= {port.name: value for port, value in made.items()}
        for port, output in made.items():
            self.sizes.unpad(output, is_loose=False)
            count = values[port.rows.port] if port.rows else None
            if port.rows and count and (self.is_padded(node.inputs[0]) or not port.rows.per_cloud):
                self._count(output, count, port.rows.axis)
        if operator is sparse.SELECT_ROWS:
            self.sizes.listed.add(node.outputs[0])
        return node.outputs


def counts_rows(node: ir.Node) -> bool:
    """Whether it takes sparse rows. Boxes get their count only in an engine, unless they come from such rows."""
    if (operator := nodes.operator_of(node)) in boxes.OPERATORS:
        return nodes.get_input(node, "count") is not None
    return operator is not None and operator.counts_rows


def _is_inferred(node: ir.Node) -> bool:
    return node.domain in (edit.STANDARD, MARKER_DOMAIN) or ("arithmetic" not in node.attributes and counts_rows(node))


def has_sparse_rows(model: ir.Model) -> bool:
    return any(node.domain == MARKER_DOMAIN or counts_rows(node) for node in edit.walk(model))


def counts_of(model: ir.Model) -> dict[ir.Value, Rows]:
    """The padded tensors of a converted model whose counts are tensors of it."""
    if not has_sparse_rows(model):
        return {}
    copy = model.clone()
    originals = dict(zip(*([*each.graph.inputs, *inner_values(each)] for each in (copy, model)), strict=True))
    sizes, found = Follower(copy, lambda _: False).sizes, {}
    for value, original in originals.items():
        if (axis := sizes.axis(value)) is not None:
            source = sizes.sources.get(sympy.S((sizes.shape(value) or ())[axis]))
            if source and source.value in originals:
                found[original] = Rows(originals[source.value], axis)
    return found


def _declared_counts(model: ir.Model) -> dict[ir.Value, ir.Value]:
    """In a file, only the count that a convolution reads by says that the model's own features are padded."""
    found = nodes.our_nodes(model, sparse.SPARSE_CONV, sparse.SPARSE_POOL, sparse.SPARSE_MAP)
    counts = {node: nodes.get_input(source, "input_count") for node, _ in found if (source := map_of(node))}
    return {edit.inputs_of(node)[0]: count for node, count in counts.items() if count}


def map_of(node: ir.Node) -> ir.Node | None:
    """The node that makes a sparse layer's map, or the node itself if it is that."""
    source = neighbours.producer() if (neighbours := nodes.get_input(node, "map")) else node
    return source if nodes.operator_of(source) is sparse.SPARSE_MAP else None


def _give_counts(node: ir.Node, operator: Operator, emit: RowEmitter) -> None:
    for port in operator.inputs:
        if port.rows and (value := nodes.get_input(node, port.name)) and emit.sizes.axis(value) is not None:
            _give_count(node, port.rows, value, emit)


def _give_count(node: ir.Node, declared: RowCount, value: ir.Value, emit: RowEmitter) -> None:
    """Fills in the count of a padded input, if the node lacks it."""
    if emit.sizes.axis(value) != declared.axis:
        raise Error(_TRANSPOSED)
    if declared.of_map and nodes.get_input(node, "map") is None:
        declared = RowCount("count")
    if declared.of_map:
        if (source := map_of(node)) and not nodes.get_input(source, declared.port):
            raise Error("its features have padding rows, but its indices were not made from the same rows.")
        return
    if (count := nodes.get_input(node, declared.port)) is None:
        nodes.set_input(node, declared.port, count := emit.count_of(value))
    if declared.per_cloud and emit.shape(value)[:2] != (1, count and emit.sizes.given_count(count, value, 1)):
        raise Error("points that a mask has kept must be one cloud, without `lengths`.")
