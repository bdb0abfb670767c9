"""Turns a dense convolution under a hard mask, and mmcv's masked node, into a masked convolution."""

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.errors import Error
from trtconv.graph import edit, nodes
from trtconv.graph.fusing import epilogue
from trtconv.graph.fusing.standard_conv import conv_arguments
from trtconv.operators.masked import ACTIVE_PIXELS, MASKED_CONV

# Every value of their output is a value of their first input.
_SELECTING = (
    "Cast",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "MaxPool",
    "ReduceMax",
    "ReduceMin",
    "Reshape",
    "Slice",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
)


def is_binary(value: ir.Value | None) -> bool:
    """Whether every element is 0 or 1 for every input."""
    node, array = value.producer() if value is not None else None, edit.constant(value)
    if value is None or value.dtype == ir.DataType.BOOL:
        return value is not None
    if array is not None:
        return bool(np.isin(array, (0, 1)).all())
    if node is None or node.domain != edit.STANDARD or value.index() != 0:
        return False
    if node.op_type == "Resize":
        attributes = edit.attributes_of(node)
        nearest = attributes.get("mode", "nearest") == "nearest" and not attributes.get("extrapolation_value")
        return nearest and is_binary(node.inputs[0])
    if node.op_type == "Sub":
        minuend = edit.constant(node.inputs[0])
        return minuend is not None and bool((minuend == 1).all()) and is_binary(node.inputs[1])
    if node.op_type in ("Concat", "Max", "Min", "Mul", "Where"):
        return all(map(is_binary, node.inputs))
    return node.op_type in _SELECTING and is_binary(node.inputs[0])


def _listed(emit: edit.Emitter, mask: ir.Value) -> dict[str, ir.Value]:
    while (cast := edit.producer(mask, "Cast")) and mask.dtype != ir.DataType.BOOL:
        mask = edit.inputs_of(cast)[0]
    pixels, count = nodes.emit_node(emit, ACTIVE_PIXELS, mask=emit.cast(mask, ir.DataType.INT32)).outputs
    return {"pixels": pixels, "count": count}


def from_mmcv(node: ir.Node) -> None:
    """Its mask is [1, H, W], and active where positive."""
    attributes, emit = edit.attributes_of(node), edit.Emitter(node)
    if len(node.inputs) not in (3, 4) or "padding" not in attributes:
        raise Error("it needs the inputs features, mask, weight and bias, and the attribute 'padding'.")
    window = {name: attributes.get(name, 1) for name in ("padding", "stride")}
    padding, stride = (value if isinstance(value, tuple) else (value, value) for value in window.values())
    mask = edit.inputs_of(node)[1]
    planes = emit("Transpose", emit("Reshape", emit.cast(mask, ir.DataType.FLOAT), [0, 0, 0, 1]), perm=[0, 3, 1, 2])
    listed = _listed(emit, emit("Greater", planes, 0.0))
    nodes.replace_node(
        node,
        MASKED_CONV,
        input=node.inputs[0],
        weight=node.inputs[2],
        bias=edit.input_at(node, 3),
        **listed,
        pads=padding * 2,
        strides=stride,
    )


def adopt_masked_convolutions(model: ir.Model) -> None:
    """Finds Conv, then perhaps BatchNorm and ReLU, then Mul by a hard mask or Where with a constant."""
    for conv in edit.walk(model, "Conv"):
        value, affines, activation = conv.outputs[0], [], "none"
        while (follower := edit.sole_consumer(value)) and activation == "none" and not _masking(follower, value):
            if edit.is_op(follower, "Relu"):
                activation = "relu"
            elif (affine := epilogue.channel_affine(follower, value)) and all(
                edit.constant(bias) is not None for bias in edit.inputs_of(conv)[2:]
            ):
                affines.append(affine)
            else:
                break
            value = follower.outputs[0]
        found = follower and _masking(follower, value)
        arguments = conv_arguments(conv, 2) if found else None
        if follower is None or not found or arguments is None or (activation == "relu" and found[1] < 0):
            continue
        if all(np.isfinite(np.float32(part)).all() for affine in affines for part in affine):
            node = nodes.replace_node(
                follower,
                MASKED_CONV,
                **arguments,
                **_listed(edit.Emitter(follower), found[0]),
                fill=found[1],
                activation=activation,
            )
            node.name = conv.name
            for affine in affines:
                epilogue.apply_affine(node, affine)


def _masking(node: ir.Node, value: ir.Value) -> tuple[ir.Value, float] | None:
    """The mask and the fill, if `node` applies one mask to all channels of `value`."""
    fill: Array | None
    if edit.is_op(node, "Mul"):
        mask, fill = edit.other_input(node, value), np.zeros(())
    elif edit.is_op(node, "Where") and node.inputs[1] is value:
        mask, fill = edit.inputs_of(node)[0], edit.constant(node.inputs[2])
    else:
        return None
    shape, mask_shape = edit.shape_of(value), edit.shape_of(mask)
    if fill is None or fill.size != 1 or fill.ndim > 4 or shape is None or len(shape) != 4 or not is_binary(mask):
        return None
    fits = any(edit.same_shape(mask_shape, (batch, 1, *shape[2:])) for batch in (1, shape[0]))
    return (mask, float(fill.item())) if fits else None
