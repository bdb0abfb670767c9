"""On TensorRT 8, an integer that may need more than 32 bits gets a flag wherever it leaves the programs."""

import numpy as np
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, guards, inference, nodes
from trtconv.graph.kinds import FLOAT, INT32, INT64
from trtconv.graph.lowering.integer_flow import INT32_RANGE, IntegerFlow, moved
from trtconv.graph.lowering.site import Site
from trtconv.graph.lowering.steps import is_arithmetic
from trtconv.graph.rows import counts
from trtconv.graph.rows.padding import SEES_PADDING, add_output
from trtconv.operators.integers import MOST_AXES
from trtconv.signature import RANGE_SUFFIX

_LIMIT = 0.999 * 2**31  # With room for rounding in FP32.


def require_32_bits(model: ir.Model) -> None:
    """Element-wise steps, moves and sorts keep all bits. Any other reader, and a sum, must do with 32."""
    flow, flags = IntegerFlow(model, has_int64=False), {}
    for node in [node for node in edit.walk(model) if node in flow.exact]:
        wide = [value for value in (*edit.inputs_of(node), *node.outputs) if flow.is_wide(value)]
        if (wide and node.graph is not model.graph) or (is_arithmetic(node) and node not in flow.steps):
            with nodes.at_layer(node):
                raise Error(
                    "TensorRT 8 has no integers of 64 bits, which it may need. Our plugin for them cannot be inside a "
                    f"condition or a loop, and needs a known rank up to {MOST_AXES}. Use TensorRT 10 or later."
                )
        is_count = max(map(abs, flow.range(edit.inputs_of(node)[0]))) <= 1
        if node.op_type == "ReduceSum" and not is_count and SEES_PADDING not in node.metadata_props:
            flags[f"{node.name}{RANGE_SUFFIX}"] = _sum_overflows(node, Site(model, node))
        for value in node.outputs:
            if value in wide and (flag := _narrow(model, value, flow)):
                flags[f"{node.name}{f'/{value.index()}' * bool(value.index())}{RANGE_SUFFIX}"] = flag
    for name, flag in flags.items():
        add_output(model, name, flag)
    if flags:
        guards.reopen_outputs(model)
        canonicalize.finish(model)
        inference.infer(model)
        counts.attach_counts(model)  # No padding may raise a flag.


def _any(emit: edit.Emitter, broken: ir.Value) -> ir.Value:
    listed = emit("Reshape", emit.cast(broken, INT32), [-1])
    return emit("ReduceMax", emit("Concat", listed, np.zeros(1, np.int32), axis=0))


def _narrow(model: ir.Model, value: ir.Value, flow: IntegerFlow) -> ir.Value | None:
    """Gives the other readers 32 bits of it. The flag, if there are any."""

    def keeps_bits(reader: ir.Node, index: int) -> bool:
        is_exact = reader in flow.exact and (reader in flow.steps or index < len(moved(reader)))
        return is_exact or edit.is_op(reader, "Shape", "Size")

    uses, maker = [use for use in value.uses() if not keeps_bits(*use)], value.producer()
    if maker is None or not (uses or value.is_graph_output()):
        return None
    emit = edit.Emitter(next(iter(model.graph[model.graph.index(maker) + 1 :]), model.graph), maker.name or "")
    narrow = emit.cast(emit.cast(value, INT32), INT64)
    low, high = (emit.constant(int(end)) for end in INT32_RANGE)
    flag = _any(emit, emit("Or", emit("Less", value, low), emit("Greater", value, high)))
    for reader, index in uses:
        reader.replace_input_with(index, narrow)
    if value.is_graph_output():
        narrow.name, value.name = value.name, f"{value.name}/wide"
        model.graph.outputs[:] = [narrow if each is value else each for each in model.graph.outputs]
    return flag


def _sum_overflows(node: ir.Node, emit: Site) -> ir.Value:
    """The same in floats shows it."""
    emit.keep_fp32()
    total = emit("ReduceSum", emit.cast(edit.inputs_of(node)[0], FLOAT), *node.inputs[1:], **edit.attributes_of(node))
    return _any(emit, emit("Greater", emit("Abs", total), _LIMIT))
