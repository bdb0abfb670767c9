"""The nodes that protect a host which runs none of our Python. docs/formats.md describes them."""

import numpy as np
import onnx_ir as ir

from trtconv import limits
from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.kinds import FLOAT, FLOATS, INT32, NEEDS_FP32
from trtconv.limit_nodes import write_condition
from trtconv.operators.shapes import is_open
from trtconv.signature import COUNT_SUFFIX, OVERFLOW_SUFFIX

_OUTPUT_GUARD = "output guard"


def _stored_limits(node: ir.Node) -> tuple[limits.Limit, ...]:
    """A guard is a Reshape whose second input has the limit as its name, since every tool keeps names."""
    target = edit.input_at(node, 1) if edit.is_op(node, "Reshape") else None
    return limits.of_engine(target.name or "") if target else ()


def is_limit(node: ir.Node) -> bool:
    return bool(_stored_limits(node))


def _data_uses(value: ir.Value) -> list[tuple[ir.Node, int]]:
    return [use for use in value.uses() if not edit.is_op(use.node, "Shape", "Size")]


def write_limits(model: ir.Model) -> None:
    """For each limit, an input is reshaped to its own shape, with one axis longer if the limit is broken."""
    inputs = {value.name: value for value in model.graph.inputs}
    written = {limit for node in model.graph for limit in _stored_limits(node)}
    wanted = [limit for limit in limits.of_model(model) if limit not in written]
    for limit in wanted:
        places = [*((inputs[name], axis) for name, axis in limit.axes), *((value, 0) for value in inputs.values())]
        x, axis = max(places, key=lambda at: (at[1] < edit.rank_of(at[0]), bool(_data_uses(at[0])), bool(at[0].uses())))
        while last := next(filter(_stored_limits, x.consumers()), None):
            x = last.outputs[0]
        uses, emit = _data_uses(x) or list(x.uses()), edit.Emitter(model.graph, "shape limit")
        # Optimisers would turn the one computed entry of a plain Concat into -1, so the target is a sum.
        sizes = [1 if i == axis else 0 if is_open(size) else size for i, size in enumerate(edit.shape_of(x) or (1,))]
        less = emit("Where", write_condition(limit.condition, inputs, emit), [1], [0])
        rest = emit("Sub", emit("Gather", emit("Shape", x), [axis]), less)
        target = emit("Add", emit("Concat", *(rest if i == axis else [0] for i in range(len(sizes))), axis=0), sizes)
        guard = emit.node("Reshape", [x, target], {})
        guard.name, target.name = f"shape limit: {limit}"[:1000], limits.network_name([limit])
        guard.outputs[0].type, guard.outputs[0].shape = x.type, x.shape
        for reader, index in uses:
            reader.replace_input_with(index, guard.outputs[0])
    if wanted:
        model.graph.sort()
        canonicalize.finish(model)


def lift_limits(model: ir.Model) -> None:
    """Moves them back to the metadata. A guard stays if the inputs that it measures have been renamed or replaced."""
    guards = {node: limit for node in model.graph for limit in _stored_limits(node)}
    names = {value.name for value in model.graph.inputs}
    found = [limit for limit in limits.of_model(model) if limit not in guards.values()]
    for node, limit in guards.items():
        measured = [edit.producer(value, "Shape") for value in edit.ancestors(edit.inputs_of(node)[1:])]
        sources = [edit.inputs_of(reader)[0] for reader in (node, *measured) if reader]
        if all(value.is_graph_input() for value in sources) and names.issuperset(dict(limit.axes)):
            edit.redirect(edit.Emitter(node), node.outputs[0], sources[0])
            edit.discard(node)
            found.append(limit)
    model.metadata_props.pop(limits.KEY, None)
    limits.record(model, found)


def guard_outputs(model: ir.Model, with_plugins: bool = True) -> None:
    """Padding rows become zeros. If a flag is set, floats are NaN, integers far from zero, and booleans alternate."""
    graph, outputs = model.graph, {value.name or "": value for value in model.graph.outputs}
    if not with_plugins and any(nodes.our_nodes(model)):
        return
    emit, raised = edit.Emitter(graph, _OUTPUT_GUARD), None
    emit.metadata = {NEEDS_FP32: "1"}  # An output that was kept in FP32 must not be rounded here.
    for flag in [value for name, value in outputs.items() if name.endswith(OVERFLOW_SUFFIX)]:
        raised = flag if raised is None else emit("Max", raised, flag)
    for index, (name, value) in enumerate(outputs.items()):
        count, dtype, rank = outputs.get(name + COUNT_SUFFIX), value.dtype or FLOAT, edit.rank_of(value)
        is_done = (getattr(value.producer(), "name", None) or "").startswith(_OUTPUT_GUARD)
        if name.endswith((COUNT_SUFFIX, OVERFLOW_SUFFIX)) or is_done or not (raised or count):
            continue
        if not isinstance(value.type, ir.TensorType) or dtype.numpy().kind not in "biufV":
            raise Error(f"the output '{name}' is not known to hold numbers, so an overflow could not show in it.")
        kept, fill = None, emit.constant(0 if count else _worst(dtype), dtype)
        if raised is not None:
            kept = emit("Equal", emit("Reshape", raised, np.zeros(0, np.int64)), np.int32(0))
            fill = emit("Where", kept, fill, emit.constant(_worst(dtype), dtype)) if count else fill
        if count is not None:
            rows = emit("Range", np.int32(0), emit.cast(emit("Gather", emit("Shape", value), 0), INT32), np.int32(1))
            real = emit("Reshape", emit("Less", rows, count), [-1] + [1] * (rank - 1))
            kept = real if kept is None else emit("And", kept, real)
        result = emit("And", kept, value) if dtype == ir.DataType.BOOL else emit("Where", kept, value, fill)
        if dtype == ir.DataType.BOOL and raised is not None:
            result = emit("Or", result, _stripes(emit, value, raised))
        graph.outputs[index], result.shape = result, value.shape
        result.name, value.name = name, f"{name}/unguarded"
    if raised or any(name.endswith(COUNT_SUFFIX) for name in outputs):
        canonicalize.finish(model)


def reopen_outputs(model: ir.Model) -> None:
    """For a model that has gained counts or flags, so that `guard_outputs` guards its outputs once more."""
    for node in model.graph:
        node.name = f"inner {node.name}" if (node.name or "").startswith(_OUTPUT_GUARD) else node.name


def _stripes(emit: edit.Emitter, value: ir.Value, raised: ir.Value) -> ir.Value:
    """All false would be an empty scene, and as a choice of rows it would hide their NaN."""
    is_raised = emit("Not", emit("Equal", emit("Reshape", raised, np.zeros(0, np.int64)), np.int32(0)))
    if not (rank := edit.rank_of(value)):
        return is_raised
    length, two = emit.cast(emit("Gather", emit("Shape", value), rank - 1), INT32), np.int32(2)
    places = emit("Range", np.int32(0), length, np.int32(1))
    return emit("And", is_raised, emit("Equal", emit("Mul", emit("Div", places, two), two), places))


def _worst(dtype: ir.DataType) -> float:
    if dtype in FLOATS or dtype == ir.DataType.BOOL:
        return np.nan if dtype in FLOATS else 0
    return max(int(dtype.min), 1 - 2**31) or int(dtype.max)
