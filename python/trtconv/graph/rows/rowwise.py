"""Nodes that make each row of a matrix from the same row of others, whatever its place."""

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.kinds import ELEMENTWISE
from trtconv.graph.rows.padding import SEES_PADDING
from trtconv.operators.sparse import ACTIVATE_ROWS, SPARSE_CONV
from trtconv.operators.spec import Role

_NOT_BY_ROW = ("CastLike", "Dropout", "Expand")


def _has_rows(value: ir.Value | None) -> bool:
    """Unless it is known to be the same for every row."""
    return value is not None and (value.shape is None or (len(value.shape) > 1 and value.shape[0] != 1))


def feature_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """Of one of our nodes, by their ports."""
    ports = zip(operator.inputs if (operator := nodes.operator_of(node)) else (), node.inputs, strict=False)
    return {port.name: value for port, value in ports if value is not None and port.role == Role.FEATURES}


def row_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose rows become the output's. There are none for any other kind of node."""
    operator = nodes.operator_of(node)
    if operator is ACTIVATE_ROWS or (operator is SPARSE_CONV and nodes.get_input(node, "map") is None):
        return list(feature_inputs(node).values())
    inputs = edit.inputs_of(node)
    is_matrix = len(node.outputs) == 1 and edit.rank_of(node.outputs[0]) == 2
    if node.domain != edit.STANDARD or not is_matrix or SEES_PADDING in node.metadata_props:
        return []
    if node.op_type in ELEMENTWISE and node.op_type not in _NOT_BY_ROW:
        return list(filter(_has_rows, inputs))
    along_channels = node.attributes.get_int("axis", 1) in (1, -1)
    if node.op_type == "Concat":
        return inputs if along_channels else []
    if node.op_type in ("Gemm", "MatMul"):
        fits = not node.attributes.get_int("transA", 0) and not _has_rows(edit.input_at(node, 2))
        return inputs[:1] if fits and edit.rank_of(inputs[0]) == edit.rank_of(inputs[1]) == 2 else []
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return inputs[:1] if edit.shape_of(inputs[1]) in ((), (1,)) else []
    if node.op_type in ("BatchNormalization", "LayerNormalization", "LogSoftmax", "Softmax"):
        fits = along_channels and not node.attributes.get_int("training_mode") and not any(map(_has_rows, inputs[1:]))
        return inputs[:1] if fits else []
    return []
