"""An engine's rounding as a graph that a CPU runs in FP32."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit
from trtconv.graph.precision.retype import retype
from trtconv.graph.precision.rules import FLOAT, HALF, MOVES, STORAGE, nodes_in_fp32


def simulated(model: ir.Model, precision: str, keep_fp32: Collection[str]) -> ir.Model:
    """A copy that computes in FP32, and rounds every weight and tensor that the engine's graph has in FP16."""
    copy = model.clone()
    retype(copy, STORAGE[precision], nodes_in_fp32(copy, precision, keep_fp32))
    for graph in copy.graphs():
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.dtype == HALF:
                if value.const_value is not None:
                    value.const_value = _widened(value.const_value)
                value.type = ir.TensorType(FLOAT)
    for node in edit.walk(copy):
        for value in node.outputs:
            if value.dtype == HALF:
                _widen_attributes(node)
                value.type = ir.TensorType(FLOAT)
                if not edit.is_op(node, *MOVES) and not _is_fused(node):
                    _round(node, value)
    canonicalize.finish(copy)
    return copy


def _is_fused(node: ir.Node) -> bool:
    """TensorRT folds a batch norm into the convolution before it, so the tensor between them is never stored."""
    follower = edit.sole_consumer(node.outputs[0])
    return edit.is_op(node, "Conv", "ConvTranspose") and edit.is_op(follower, "BatchNormalization")


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _widen_attributes(node: ir.Node) -> None:
    for name, value in edit.attributes_of(node).items():
        if name in ("to", "dtype") and value == HALF:
            edit.set_attributes(node, **{name: int(FLOAT)})
        elif node.attributes[name].type == ir.AttributeType.TENSOR and value.dtype == HALF:
            edit.set_attributes(node, **{name: _widened(value)})


def _round(node: ir.Node, value: ir.Value) -> None:
    narrow = ir.node("Cast", [None], {"to": int(HALF)}, name=f"{node.name}/round")
    wide = ir.node("Cast", narrow.outputs, {"to": int(FLOAT)}, name=f"{node.name}/widen")
    edit.Emitter(node).graph.insert_after(node, [narrow, wide])
    result = wide.outputs[0]
    narrow.outputs[0].type, result.type, result.shape = ir.TensorType(HALF), ir.TensorType(FLOAT), value.shape
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    narrow.replace_input_with(0, value)
    result.name, value.name = value.name, f"{value.name}/unrounded"
