"""Runs LayerNorm, with the residual sum before it, on our kernel. That is for TensorRT 8, which has no such layer.

Written out in FP32, each takes several passes, and many seconds to build. A model without plugins is left without them.
"""

import onnx_ir as ir

from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.int8.pairs import is_quantised
from trtconv.graph.kinds import FLOAT, STORAGE
from trtconv.operators.arithmetic import LAYER_NORM
from trtconv.operators.shapes import is_static

_ARITHMETICS = {STORAGE[name]: name for name in ("fp32", "fp16", "bf16")}


def suitable(model: ir.Model) -> list[ir.Node]:
    """Those over the last axis, with a constant scale and bias for each channel."""
    if not any(nodes.our_nodes(model)) or is_quantised(model):
        return []
    return [node for node in edit.walk(model, "LayerNormalization") if node.graph is model.graph and _fits(node)]


def _fits(node: ir.Node) -> bool:
    x, *parameters = edit.inputs_of(node)
    shape, arrays = edit.shape_of(x) or (), [edit.constant(value) for value in parameters]
    return (
        bool(shape and arrays and is_static(shape[-1:]) and shape[-1] > 0)
        and x.dtype in _ARITHMETICS
        and len(node.outputs) == 1
        and node.attributes.get_int("axis", -1) in (-1, len(shape) - 1)
        and all(array is not None and array.shape == shape[-1:] for array in arrays)
    )


def adopt_layer_norms(model: ir.Model) -> None:
    """Takes a model with a precision, in which only suitable ones are left."""
    for node in edit.walk(model, "LayerNormalization"):
        emit, (x, *parameters) = edit.Emitter(node), edit.inputs_of(node)
        ports = dict(zip(("scale", "bias"), (emit.cast(value, FLOAT) for value in parameters), strict=False))
        terms = edit.inputs_of(total) if (total := edit.producer(x, "Add")) and edit.sole_consumer(x) else []
        if terms and all(edit.same_shape(edit.shape_of(term), edit.shape_of(x)) for term in terms):
            x, ports["residual"] = terms
        assert x.dtype is not None
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        plugin = nodes.emit_plugin(emit, LAYER_NORM, _ARITHMETICS[x.dtype], {"input": x} | ports, epsilon=epsilon)
        plugin.name = node.name
        edit.substitute(node.outputs[0], plugin.outputs[0])
    canonicalize.finish(model)
