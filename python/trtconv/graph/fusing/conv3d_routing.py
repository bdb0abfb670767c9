"""Decides which 3D convolutions and normalisations run as plugins, and turns each layer that way."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.fusing import reasons
from trtconv.graph.fusing.standard_conv import conv_arguments
from trtconv.graph.standard import to_standard
from trtconv.operators.volumetric import CONV, CONV_TRANSPOSE, GROUP_NORM

MODES = ("auto", "plugin", "native", "keep")
# A mode, or whether each convolution is to be a plugin, by name. Those that are not named go by the rule.
Choice = str | Mapping[str, bool]
_THIN = 4


def rule_prefers_plugin(node: ir.Node) -> bool:
    """TensorRT is slow on depthwise layers, and on thin ones unless they are pointwise. On the rest it is good."""
    weight, group = edit.shape_of(node.inputs[1]) or (), node.attributes.get_int("group", 1)
    if group > 1:
        return weight[:2] == (group, 1)
    return not node.op_type.endswith("Transpose") and min(weight[:2]) <= _THIN and math.prod(weight[2:]) > 1


def route_layers(model: ir.Model, choice: Choice) -> None:
    def wants_plugin(node: ir.Node) -> bool:
        if isinstance(choice, str):
            return rule_prefers_plugin(node) if choice == "auto" else choice == "plugin"
        return choice.get(node.name or "", rule_prefers_plugin(node))

    if choice == "keep":
        return
    for node, _ in nodes.our_nodes(model, CONV, CONV_TRANSPOSE, GROUP_NORM):
        if choice == "native" if node.op_type == GROUP_NORM.node_type else not wants_plugin(node):
            to_standard.expand(model, node)
    of_constants = canonicalize.constant_nodes(model)
    for node in edit.walk(model, "Conv", "ConvTranspose"):
        if node in of_constants:
            continue
        # In 2D, TensorRT needs us only for depthwise transposed layers.
        arguments = conv_arguments(node, 3) or (conv_arguments(node, 2) if node.op_type == "ConvTranspose" else None)
        if arguments and wants_plugin(node) and (len(arguments["pads"]) == 6 or rule_prefers_plugin(node)):
            nodes.replace_node(node, CONV if node.op_type == "Conv" else CONV_TRANSPOSE, **arguments)
        elif edit.rank_of(edit.input_at(node, 1)) == 5 and choice != "native":
            if arguments and not isinstance(choice, str) and node.name in choice:
                _take_padding(node, arguments)
            fixed = "it is quantised, or its weight's shape or its padding is not given by constants"
            reasons.decline(node, "3D plugin", "TensorRT's own kernel was chosen for its shape" if arguments else fixed)
    if choice != "native":
        ranks = (4, 5) if any(nodes.our_nodes(model)) else (5,)  # An image's norm is no reason to need our library.
        for node in edit.walk(model, "InstanceNormalization", "GroupNormalization"):
            if node not in of_constants:
                _adopt_norm(node, ranks)


def _take_padding(conv: ir.Node, arguments: Mapping[str, Any]) -> None:
    """A layer is timed with the Pad before it folded in, so it must run so."""
    padded = edit.inputs_of(conv)[0]
    if padded is not arguments["input"]:
        conv.replace_input_with(0, arguments["input"])
        edit.set_attributes(conv, pads=arguments["pads"], auto_pad="NOTSET")
        edit.discard(padded.producer())


def _adopt_norm(node: ir.Node, ranks: tuple[int, ...]) -> None:
    source, last = edit.inputs_of(node)[0], node
    shape, scale, bias = edit.shape_of(source), node.inputs[1], node.inputs[2]
    if shape is None or len(shape) < 3 or not isinstance(shape[1], int):
        return
    groups = node.attributes.get_int("num_groups", shape[1])
    # PyTorch writes GroupNorm as an InstanceNorm of the groups, between two Reshapes.
    before, after = edit.producer(source, "Reshape"), edit.sole_consumer(node.outputs[0])
    before = before if node.op_type == "InstanceNormalization" else None
    if len(shape) == 3 and before and after and edit.is_op(after, "Reshape") and _undoes(after, before, shape[0]):
        source, last = edit.inputs_of(before)[0], after
        shape = edit.shape_of(source) or ()
    is_map = len(shape) in ranks and isinstance(shape[1], int) and not edit.producer(source, "DequantizeLinear")
    if not is_map or groups < 1 or shape[1] % groups:
        return
    if edit.shape_of(scale) != (shape[1],):  # One value for each group.
        arrays = [edit.constant(value) for value in (scale, bias)]
        if any(array is None for array in arrays):
            reasons.decline(node, "3D plugin", "its scale and bias for each group are not constants")
            return
        scale, bias = (
            edit.Emitter(last).constant(np.repeat(np.asarray(array), shape[1] // groups)) for array in arrays
        )
    arguments = {"scale": scale, "bias": bias, "groups": groups, "epsilon": node.attributes.get_float("epsilon", 1e-5)}
    nodes.replace_node(last, GROUP_NORM, input=source, **arguments).name = node.name


def _undoes(after: ir.Node, before: ir.Node, batch: object) -> bool:
    """Whether the first Reshape keeps the batch, and the second restores the shape."""
    original, first_size = edit.shape_of(before.inputs[0]), (edit.integers(before, 1, "shape") or [-1])[0]
    keeps_batch = first_size == 0 or (original is not None and edit.same_shape(original[:1], (batch,)))
    return keeps_batch and edit.same_shape(original, edit.shape_of(after.outputs[0]))
