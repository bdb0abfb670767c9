"""Folds the nodes after one of ours into its epilogue: activation(sum * scale + bias + residual).

A node is folded only if nothing else uses the tensor before it, so no fold crosses a Q/DQ pair or hides an output.
"""

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.graph import edit, nodes
from trtconv.operators.spec import Operator

Affine = tuple[Array, Array]  # A factor and an addend for each channel.


def fold_epilogues(model: ir.Model) -> None:
    for node, operator in nodes.our_nodes(model):
        while "activation" in operator.defaults and nodes.own_attributes(node)["activation"] == "none":
            follower = edit.sole_consumer(node.outputs[0])
            if follower is None or not any(fold(node, operator, follower) for fold in _FOLDS):
                break
            edit.substitute(follower.outputs[0], node.outputs[0])


def channel_affine(node: ir.Node, value: ir.Value) -> Affine | None:
    """What `node` does to `value`, if that is to scale and shift each channel by constants."""
    shape = edit.shape_of(value)
    if shape is None or len(shape) < 2 or not isinstance(shape[1], int):
        return None
    if edit.is_op(node, "BatchNormalization"):
        return _batch_norm_affine(node, shape[1])
    if not edit.is_op(node, "Add", "Sub", "Mul", "Div") or (
        node.op_type in ("Sub", "Div") and node.inputs[0] is not value
    ):
        return None
    operand = edit.constant(edit.other_input(node, value))
    if operand is None or operand.ndim > len(shape):
        return None
    aligned = (1,) * (len(shape) - operand.ndim) + operand.shape
    if operand.size != aligned[1] or operand.size not in (1, shape[1]):
        return None
    operand = np.broadcast_to(operand.reshape(-1).astype(np.float64), shape[1])
    one, zero = np.ones(shape[1]), np.zeros(shape[1])
    with np.errstate(all="ignore"):
        return {"Add": (one, operand), "Sub": (one, -operand), "Mul": (operand, zero), "Div": (1 / operand, zero)}[
            node.op_type
        ]


def _batch_norm_affine(node: ir.Node, channels: int) -> Affine | None:
    arrays = [array for value in node.inputs[1:] if (array := edit.constant(value)) is not None]
    if (
        len(node.outputs) != 1
        or node.attributes.get_int("training_mode", 0) != 0
        or [a.shape for a in arrays] != [(channels,)] * 4
    ):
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
    # A residual is added after the scale, and a fill value never meets it.
    if not operator.has_port("scale") or "fill" in operator.defaults or nodes.get_input(node, "residual") is not None:
        return False
    affine = channel_affine(follower, node.outputs[0])
    return affine is not None and apply_affine(node, affine)


def _fold_residual(node: ir.Node, operator: Operator, follower: ir.Node) -> bool:
    if (
        not edit.is_op(follower, "Add")
        or not operator.has_port("residual")
        or nodes.get_input(node, "residual") is not None
    ):
        return False
    residual = edit.other_input(follower, node.outputs[0])
    if edit.producer(residual, "DequantizeLinear") or not edit.same_shape(
        edit.shape_of(residual), edit.shape_of(node.outputs[0])
    ):
        return False
    nodes.set_input(node, "residual", residual)
    graph = edit.Emitter(node).graph
    graph.remove(node)  # The residual may be computed later than the node was.
    graph.insert_before(follower, node)
    return True


def _fold_activation(node: ir.Node, _: Operator, follower: ir.Node) -> bool:
    if edit.is_op(follower, "Relu"):
        edit.set_attributes(node, activation="relu")
    elif edit.is_op(follower, "LeakyRelu"):
        edit.set_attributes(node, activation="leaky_relu", alpha=follower.attributes.get_float("alpha", 0.01))
    elif edit.is_op(follower, "PRelu") and (slope := edit.constant(follower.inputs[1])) is not None and slope.size == 1:
        edit.set_attributes(node, activation="leaky_relu", alpha=float(slope.item()))
    elif edit.is_op(follower, "Gelu") and follower.attributes.get_string("approximate", "none") == "none":
        edit.set_attributes(node, activation="gelu")
    else:
        return False
    return True


_FOLDS = (_fold_affine, _fold_residual, _fold_activation)
