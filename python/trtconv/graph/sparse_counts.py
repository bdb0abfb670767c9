"""Sparse tensors in a graph have capacity for more rows than are real, and a count says how many are.

The count is a fact of the graph: it is followed from the node that makes it to every consumer of those rows. Each of
our nodes is given it, a standard node must keep rows apart, and an output gets a second one that holds it.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from trtconv.errors import Error
from trtconv.graph import edit, nodes
from trtconv.graph.row_axes import row_axis
from trtconv.operators.sparse import SPARSE_CONV, SPARSE_MAP, SPARSE_POOL, SPARSE_SITES, TO_DENSE, VOXELIZE
from trtconv.signature import COUNT_SUFFIX, OVERFLOW_SUFFIX

# Nodes by which the exporter states what only the model knows. Each passes its first input on, and none reaches a file.
MARKER_DOMAIN = "trtconv.markers"
COUNTED = "Counted"  # (rows, count): only so many rows are real.
IN_BATCH = "InBatch"  # (coordinates, batch size): a real row's frame beyond that batch is an error.

BATCH_SUFFIX = f"/batch{OVERFLOW_SUFFIX}"

_INT32 = ir.DataType.INT32
_TRANSPOSED = "it takes the columns of a sparse tensor for its rows."
_CURE = "Make the tensor dense first, or do this step on the engine's outputs."


class Rows(NamedTuple):
    count: ir.Value
    axis: int = 0


Counts = dict[ir.Value, Rows]  # Of each padded tensor.


@functools.cache
def register_markers() -> None:
    def pass_on(context: Any) -> None:
        if (found := context.get_input_type(0)) is not None:
            context.set_output_type(0, found)

    types = onnx.defs.get_schema("Shape").inputs[0].types
    for name in (COUNTED, IN_BATCH):
        schema = OpSchema(
            name,
            MARKER_DOMAIN,
            1,
            inputs=[OpSchema.FormalParameter("rows", "T"), OpSchema.FormalParameter("number", "tensor(int32)")],
            outputs=[OpSchema.FormalParameter("output", "T")],
            type_constraints=[("T", list(types), "")],
        )
        schema.set_type_and_shape_inference_function(pass_on)
        onnx.defs.register_schema(schema)


def attach_counts(model: ir.Model) -> None:
    """Gives every consumer of padded rows its count, and adds outputs for counts and for flags of overflow."""
    graph = model.graph
    counts = follow_counts(model)
    wanted = {}
    for value in graph.outputs:
        if value in counts:
            if counts[value].axis:
                raise Error(f"the output '{value.name}' must have the rows of its sparse tensor on its first axis.")
            wanted[f"{value.name}{COUNT_SUFFIX}"] = counts[value].count
    for node, operator in nodes.our_nodes(model, SPARSE_SITES, VOXELIZE):
        attributes = nodes.own_attributes(node)
        if attributes["capacity"] if operator is VOXELIZE else attributes["rule"] == "spconv":
            _require_main_graph(model, node)
            wanted[f"{node.name}{OVERFLOW_SUFFIX}"] = node.outputs[-1]
    wanted |= _batch_flags(model, counts)
    for name, source in wanted.items():
        if name not in {value.name for value in graph.outputs}:
            copy = edit.Emitter(graph)("Identity", source)
            copy.name, copy.shape = name, ir.Shape([1])
            graph.outputs.append(copy)
    for node in _markers(model, COUNTED, IN_BATCH):
        source, marked = edit.inputs_of(node)[0], node.outputs[0]
        if marked.is_graph_output():
            edit.substitute(marked, edit.Emitter(node)("Identity", source))
        else:
            marked.replace_all_uses_with(source)
            edit.discard(node)


def _markers(model: ir.Model, *kinds: str) -> list[ir.Node]:
    return [node for node in edit.walk(model) if node.domain == MARKER_DOMAIN and node.op_type in kinds]


def _require_main_graph(model: ir.Model, node: ir.Node) -> None:
    if node.graph is not model.graph:
        with nodes.at_layer(node):
            raise Error("a layer that can run out of rows or frames cannot be inside a condition or a loop.")


def _restates(node: ir.Node, counts: Counts) -> bool:
    """Whether it is a marker of a count that its rows have anyway."""
    if node.domain != MARKER_DOMAIN or (rows := counts.get(edit.inputs_of(node)[0])) is None:
        return False
    return _origin(rows.count) is _origin(counts[node.outputs[0]].count)


def _batch_flags(model: ir.Model, counts: Counts) -> dict[str, ir.Value]:
    """For each dense tensor whose batch may be too small: zero, or the batch size that the real rows need."""
    flags, seen = {}, set()
    for marker in _markers(model, IN_BATCH):
        sites, size = edit.inputs_of(marker)[0], int(np.asarray(edit.constant(marker.inputs[1])).item())
        while (source := sites.producer()) and (nodes.operator_of(source) is SPARSE_SITES or _restates(source, counts)):
            sites = edit.inputs_of(source)[0]  # Strided layers keep each row's frame.
        if source is not None and nodes.operator_of(source) is VOXELIZE:
            clouds = (edit.shape_of(source.inputs[0]) or (None,))[0]
            if isinstance(clouds, int) and clouds <= size:
                continue
        if (sites, size) in seen:
            continue
        seen.add((sites, size))
        _require_main_graph(model, marker)
        emit, none = edit.Emitter(marker), np.int32([-1])
        frames = emit("Gather", sites, 0, axis=1)
        if sites in counts:
            rows = emit.cast(emit("Gather", emit("Shape", sites), 0), _INT32)
            real = emit("Less", emit("Range", np.int32(0), rows, np.int32(1)), counts[sites].count)
            frames = emit("Where", real, frames, none)
        needed = emit("Sub", emit("ReduceMax", emit("Concat", frames, none, axis=0)), none)
        (layer, *_) = marker.outputs[0].consumers()
        flags[f"{layer.name}{BATCH_SUFFIX}"] = emit(
            "Where", emit("Greater", needed, np.int32(size)), needed, np.int32([0])
        )
    return flags


def set_capacity(model: ir.Model, rows: int) -> None:
    """For every layer that can grow the rows. Shapes must be inferred again afterwards."""
    if not 1 <= rows <= 2**27:
        raise Error(f"the capacity is {rows}, but must be from 1 to 2^27 rows.")
    stale = set()
    for node in edit.walk(model):
        if nodes.operator_of(node) is SPARSE_SITES and nodes.own_attributes(node)["rule"] == "spconv":
            edit.set_attributes(node, capacity=rows)
            stale.add(node.outputs[0])
        elif stale.intersection(node.inputs) and nodes.operator_of(node) is not TO_DENSE:
            stale.update(node.outputs)
    for value in stale:
        value.shape = None


def follow_counts(model: ir.Model) -> Counts:
    """Finds the padded tensors, fills in the counts that our nodes lack, and refuses a node that mixes rows."""
    counts = _declared_counts(model)
    for node in edit.walk(model):
        with nodes.at_layer(node):
            counts.update(_of_outputs(node, counts))
    for node in edit.walk(model):
        graphs = [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]
        if any(value in counts for graph in graphs for value in graph.outputs):
            with nodes.at_layer(node):
                raise Error(f"the rows of a sparse tensor cannot leave a condition or a loop. {_CURE}")
    return counts


def _declared_counts(model: ir.Model) -> Counts:
    """In a file, only the count that a convolution reads by says that the model's own features are padded."""
    counts = {}
    for node, kind in nodes.our_nodes(model, SPARSE_CONV, SPARSE_POOL, SPARSE_MAP):
        source = node if kind is SPARSE_MAP else edit.inputs_of(node)[1].producer()
        count = nodes.get_input(source, "input_count") if source and nodes.operator_of(source) is SPARSE_MAP else None
        if count is not None:
            counts[edit.inputs_of(node)[0]] = Rows(count)
    return counts


def _origin(count: ir.Value) -> ir.Value:
    while node := edit.producer(count, "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        count = edit.inputs_of(node)[0]
    return count


def _clears_padding(node: ir.Node, padded: dict[int, Rows]) -> bool:
    """Whether it is the `Where(Range < count, column, constant)` of a batch's flag."""
    real = edit.producer(node.inputs[0], "Less") if edit.is_op(node, "Where") and list(padded) == [1] else None
    return (
        real is not None
        and edit.is_op(edit.sole_consumer(node.outputs[0]), "Concat")
        and edit.producer(node.inputs[1], "Gather") is not None
        and _origin(edit.inputs_of(real)[1]) is _origin(padded[1].count)
    )


def _of_outputs(node: ir.Node, counts: Counts) -> Counts:
    operator = nodes.operator_of(node)
    padded = {index: counts[value] for index, value in enumerate(node.inputs) if value in counts and value is not None}

    def count_of(*rows_ports: str, port: str = "count") -> ir.Value | None:
        """The node's input `port`, which is filled in from the first of these inputs that is padded."""
        found = [(name, counts[value]) for name in rows_ports if (value := nodes.get_input(node, name)) in counts]
        if any(rows.axis != (name == "map") for name, rows in found):
            raise Error(_TRANSPOSED)
        if found and nodes.get_input(node, port) is None:
            nodes.set_input(node, port, found[0][1].count)
        return nodes.get_input(node, port)

    if operator is SPARSE_SITES:
        count_of("coordinates")
    if operator is SPARSE_SITES or (operator is VOXELIZE and not padded):
        return dict.fromkeys(node.outputs[:-2], Rows(node.outputs[-2]))
    if operator is SPARSE_MAP:
        count_of("inputs", port="input_count")
        count = count_of("outputs", port="output_count")
        return {node.outputs[0]: Rows(count, 1)} if count else {}
    if operator in (SPARSE_CONV, SPARSE_POOL):
        source = edit.inputs_of(node)[1].producer()
        if (
            0 in padded
            and source
            and nodes.operator_of(source) is SPARSE_MAP
            and not nodes.get_input(source, "input_count")
        ):
            raise Error("its features have padding rows, but its indices were not made from the same rows.")
        if 0 in padded and padded[0].axis:
            raise Error(_TRANSPOSED)
        count = count_of("map")
        return {node.outputs[0]: Rows(count)} if count else {}
    if operator is TO_DENSE:
        count_of("coordinates", "features")
        return {}
    if node.domain == MARKER_DOMAIN and node.op_type == COUNTED:
        count = edit.inputs_of(node)[1]
        if 0 in padded and padded[0].axis:
            raise Error(_TRANSPOSED)
        return {node.outputs[0]: Rows(count)}
    if edit.is_op(node, "CastLike"):
        padded.pop(1, None)
    if not padded or edit.is_op(node, "Shape") or _clears_padding(node, padded):
        return {}
    if len({_origin(rows.count) for rows in padded.values()}) > 1:
        raise Error(f"it joins sparse tensors whose numbers of real rows can differ. {_CURE}")
    axes = {index: rows.axis for index, rows in padded.items()}
    axis = axes[0] if node.domain == MARKER_DOMAIN else row_axis(node, axes)
    if axis is None:
        raise Error(
            f"it mixes the rows of a sparse tensor, which in an engine has padding rows after the real ones. {_CURE}"
        )
    return dict.fromkeys(node.outputs, Rows(next(iter(padded.values())).count, axis))


expose_counts = attach_counts
