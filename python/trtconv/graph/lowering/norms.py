"""ONNX's normalisation nodes as plain arithmetic."""

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import edit
from trtconv.graph.precision.rules import NEEDS_FP32


def expand_norm(node: ir.Node, emit: edit.Emitter) -> None:
    """The reductions take their axes as an attribute, as they do up to opset 17."""
    x, shape = edit.inputs_of(node)[0], edit.shape_of(node.inputs[0])
    if shape is None or any(output.uses() for output in node.outputs[1:]):
        raise Error("a normalisation needs an input of known rank, and its statistics cannot be used elsewhere.")
    scale, bias = node.inputs[1], edit.input_at(node, 2)
    grouped = node.op_type == "GroupNormalization"
    by_channel = grouped or node.op_type == "InstanceNormalization"
    emit.metadata = {NEEDS_FP32: "1"}  # A square overflows FP16 from 256 on.

    value = emit("Reshape", x, [0, node.attributes.get_int("num_groups"), -1]) if grouped else x
    first_axis = 2 if by_channel else node.attributes.get_int("axis", -1) % len(shape)
    axes = list(range(first_axis, 3 if grouped else len(shape)))
    if node.op_type != "RMSNormalization":
        value = emit("Sub", value, emit("ReduceMean", value, axes=axes))
    variance = emit("ReduceMean", emit("Mul", value, value), axes=axes)
    value = emit("Div", value, emit("Sqrt", emit("Add", variance, node.attributes.get_float("epsilon", 1e-5))))

    # Before opset 21, a group norm's scale and bias have one value for each group.
    by_group = grouped and edit.shape_of(scale) == (node.attributes.get_int("num_groups"),)
    if grouped and not by_group:
        value = emit("Reshape", value, emit("Shape", x))
    for op_type, operand in (("Mul", scale), ("Add", bias)):
        if operand is not None:
            spread = [1, -1] + [1] * (1 if by_group else len(shape) - 2)
            value = emit(op_type, value, emit("Reshape", operand, spread) if by_channel else operand)
    edit.substitute(node.outputs[0], emit("Reshape", value, emit("Shape", x)) if by_group else value)
