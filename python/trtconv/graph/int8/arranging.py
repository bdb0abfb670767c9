"""Brings any tool's Q/DQ pairs into the form that every TensorRT fuses, or refuses them."""

import numpy as np
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.int8 import pairs
from trtconv.graph.int8.pairs import DQ, Q
from trtconv.operators.sparse import SPARSE_CONV

_SYMMETRIC = "Quantise the float model with `trtconv quantize`, or with your tool's symmetric INT8 settings."


def require_pairs(model: ir.Model) -> None:
    if not pairs.is_quantised(model):
        raise Error(
            "int8 needs a file with Q/DQ pairs, and this has none. "
            "Make one with `trtconv quantize model.onnx --inputs a.npz b.npz -o int8.onnx`."
        )
    for node in edit.walk(model, Q, DQ):
        integers = node.outputs[0] if node.op_type == Q else edit.inputs_of(node)[0]
        step, zero = (edit.constant(edit.input_at(node, index)) for index in (1, 2))
        with nodes.at_layer(node):
            if integers.dtype == ir.DataType.UINT8 or (zero is not None and zero.astype(float).any()):
                raise Error(f"it is unsigned or has a zero point, and TensorRT takes neither. {_SYMMETRIC}")
            if step is None:
                raise Error(f"its scale is computed, as in dynamic quantisation. {_SYMMETRIC}")
            if not (np.isfinite(step) & (step > 0)).all():
                raise Error("it has a scale that is not a positive number. Calibrate the model again.")


def arrange(model: ir.Model) -> None:
    """Gives each reader a pair of its own. Biases, and the weights of layers that have no INT8, become constants."""
    for dequantize in edit.walk(model, DQ):
        dequantize.attributes.pop("output_dtype", None)  # The scale's type says it.
        is_bias = edit.inputs_of(dequantize)[0].dtype == ir.DataType.INT32
        for number, (reader, index) in enumerate(list(dequantize.outputs[0].uses())):
            is_float_layer = nodes.operator_of(reader) not in (None, SPARSE_CONV)
            if (is_bias or is_float_layer) and (weight := pairs.stored_weight(dequantize.outputs[0])):
                reader.replace_input_with(index, edit.Emitter(reader).constant(weight.floats()))
            elif number:
                reader.replace_input_with(index, _copy(dequantize, reader))
    for quantize in edit.walk(model, Q):
        for reader, index in list(quantize.outputs[0].uses())[1:]:
            reader.replace_input_with(index, _copy(quantize, reader))
    canonicalize.finish(model)


def _copy(node: ir.Node, reader: ir.Node) -> ir.Value:
    (value,) = edit.Emitter(reader).node(node.op_type, node.inputs, edit.attributes_of(node)).outputs
    value.type, value.shape = node.outputs[0].type, node.outputs[0].shape
    return value
