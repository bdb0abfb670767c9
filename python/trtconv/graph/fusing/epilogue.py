"""Folds the nodes after one of ours into its epilogue: activation(sum * scale + bias + residual).

A node is folded only if nothing else uses the tensor before it, so no fold crosses a Q/DQ pair or hides an output.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.graph import edit, nodes
from trtconv.graph.fusing import reasons
from trtconv.operators import BY_NODE_TYPE
from trtconv.operators.activations import ACTIVATIONS, NONE
from trtconv.operators.sparse import SPARSE_CONV
from trtconv.operators.spec import Operator

Affine = tuple[Array, Array]  # A factor and an addend for each channel.
_FOLD = "epilogue"
_BY_OP_TYPE = {activation.op_type: name for name, activation in ACTIVATIONS.items()}


def fold_epilogues(model: ir.Model) -> None:
    for node, _ in nodes.our_nodes(model):
        fold_followers(node)


def fold_followers(node: ir.Node, may_fold: Callable[[ir.Node], bool] = lambda _: True) -> bool:
    """Gives whether it folded any."""
    operator, has_folded = BY_NODE_TYPE[node.op_type], False
    while "activation" in operator.defaults and nodes.own_attributes(node)["activation"] == NONE:
        reasons.of(node).pop(_FOLD, None)  # It is tried again.
        if not all(map(may_fold, node.outputs[0].consumers())):
            break
        last = _fold_sigmoid_gate(node) or _fold_follower(node, operator)
        if last is None:
            break
        edit.substitute(last.outputs[0], node.outputs[0])
        has_folded = True
    return has_folded


def _fold_follower(node: ir.Node, operator: Operator) -> ir.Node | None:
    """Gives the node that it folded."""
    output = node.outputs[0]
    if follower := edit.sole_consumer(output):
        return follower if any(fold(node, operator, follower) for fold in _FOLDS) else None
    for reader in output.consumers():
        if edit.is_op(reader, "BatchNormalization", "Add", "PRelu", *_BY_OP_TYPE):
            _decline(node, reader, "is not all that reads the layer's output")
    return None


def _decline(node: ir.Node, follower: ir.Node, reason: str) -> bool:
    return reasons.decline(node, _FOLD, f"the {follower.op_type} {follower.name!r} {reason}")


def _fold_sigmoid_gate(node: ir.Node) -> ir.Node | None:
    if product := sigmoid_gate(node.outputs[0]):
        nodes.set_attributes(node, activation="silu")
    return product


def sigmoid_gate(output: ir.Value) -> ir.Node | None:
    """The Mul, if all that reads this is SiLU as x * Sigmoid(x), which is how exporters write it."""
    if len(output.uses()) != 2 or output.is_graph_output():
        return None
    for sigmoid in output.consumers():
        if edit.is_op(sigmoid, "Sigmoid") and sigmoid.graph is output.graph:
            product = edit.sole_consumer(sigmoid.outputs[0])
            if product is not None and edit.is_op(product, "Mul") and output in product.inputs:
                return product
    return None


def channel_affine(node: ir.Node, value: ir.Value, axis: int = 1) -> Affine | None:
    """What `node` does to `value`, if that is to scale and shift each channel by constants."""
    shape = edit.shape_of(value)
    if shape is None or len(shape) <= axis or not isinstance(channels := shape[axis], int):
        return None
    if edit.is_op(node, "BatchNormalization"):
        return _batch_norm_affine(node, channels) if axis == 1 else None
    if not edit.is_op(node, "Add", "Mul", *(("Sub", "Div") if edit.input_at(node, 0) is value else ())):
        return None
    operand = edit.constant(edit.other_input(node, value))
    if operand is None or operand.ndim > len(shape):
        return None
    aligned = (1,) * (len(shape) - operand.ndim) + operand.shape
    if operand.size != aligned[axis] or operand.size not in (1, channels):
        return None
    operand = np.broadcast_to(operand.reshape(-1).astype(np.float64), channels)
    one, zero = np.ones(channels), np.zeros(channels)
    with np.errstate(all="ignore"):
        forms = {"Add": (one, operand), "Sub": (one, -operand), "Mul": (operand, zero), "Div": (1 / operand, zero)}
    return forms[node.op_type]


def _batch_norm_affine(node: ir.Node, channels: int) -> Affine | None:
    arrays = [array for value in node.inputs[1:] if (array := edit.constant(value)) is not None]
    is_training = len(node.outputs) != 1 or bool(node.attributes.get_int("training_mode"))
    if is_training or [array.shape for array in arrays] != [(channels,)] * 4:
        return None
    gamma, beta, mean, variance = (array.astype(np.float64) for array in arrays)
    with np.errstate(all="ignore"):
        factor = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return factor, beta - mean * factor


def apply_affine(node: ir.Node, affine: Affine) -> bool:
    """Merges into the node's scale and bias, if those are constants and the result is finite."""
    factor, addend = affine
    values = nodes.get_input(node, "scale"), nodes.get_input(node, "bias")
    scale, bias = (
        default if value is None else edit.constant(value) for value, default in zip(values, (1.0, 0.0), strict=True)
    )
    if scale is None or bias is None:
        return False
    with np.errstate(all="ignore"):
        merged = {"scale": (scale * factor).astype(np.float32), "bias": (bias * factor + addend).astype(np.float32)}
    if not all(np.isfinite(array).all() for array in merged.values()):
        return False
    for (port, array), neutral in zip(merged.items(), (1, 0), strict=True):
        nodes.set_input(node, port, edit.Emitter(node).constant(array) if (array != neutral).any() else None)
    return True


def _fold_affine(node: ir.Node, operator: Operator, follower: ir.Node) -> bool:
    affine = channel_affine(follower, node.outputs[0])
    if affine is None or not operator.has_port("scale"):
        return False
    if "fill" in operator.defaults:
        return _decline(node, follower, "would also change the inactive pixels")
    if nodes.get_input(node, "residual") is not None:
        return _decline(node, follower, "comes after the residual")
    return apply_affine(node, affine) or _decline(node, follower, "gives no constant and finite scale and bias")


def _fold_residual(node: ir.Node, operator: Operator, follower: ir.Node) -> bool:
    if not edit.is_op(follower, "Add") or not operator.has_port("residual"):
        return False
    if nodes.get_input(node, "residual") is not None:
        return _decline(node, follower, "would be a second residual")
    residual = edit.other_input(follower, node.outputs[0])
    if edit.producer(residual, "DequantizeLinear") and operator is not SPARSE_CONV:
        return _decline(node, follower, "adds a quantised tensor")
    if not edit.same_shape(edit.shape_of(residual), edit.shape_of(node.outputs[0])):
        return _decline(node, follower, "adds a tensor that is not known to have the output's shape")
    nodes.set_input(node, "residual", residual)
    graph = edit.Emitter(node).graph
    graph.remove(node)  # The residual may be computed later than the node was.
    graph.insert_before(follower, node)
    return True


def _fold_activation(node: ir.Node, _: Operator, follower: ir.Node) -> bool:
    found = activation_in(follower)
    if isinstance(found, str):
        return _decline(node, follower, found)
    if found:
        nodes.set_attributes(node, **found)
    return bool(found)


def activation_in(node: ir.Node) -> dict[str, Any] | str | None:
    """Our attributes for a standard activation, or why there are none. None for any other node."""
    if edit.is_op(node, "PRelu"):
        slope = edit.constant(node.inputs[1])
        if slope is None or slope.size != 1:
            return "has no single constant slope"
        return {"activation": "leaky_relu", "alpha": float(slope.item())}
    if not edit.is_op(node, *_BY_OP_TYPE):
        return None
    name, given = _BY_OP_TYPE[node.op_type], edit.attributes_of(node)
    activation = ACTIVATIONS[name]
    for key, value in activation.fixed.items():
        if given.get(key, value) != value:
            return f"has {key}={given[key]!r}, and only {value!r} folds"
    alpha = {} if activation.alpha is None else {"alpha": given.get("alpha", activation.alpha)}
    return {"activation": name, **alpha}


_FOLDS = (_fold_affine, _fold_residual, _fold_activation)
