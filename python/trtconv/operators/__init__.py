"""Each operator's inputs, attributes and shapes. ONNX nodes and PyTorch operators are both made from these."""

from trtconv.operators.deformable import DEFORM_CONV

OPERATORS = (DEFORM_CONV,)
BY_NODE_TYPE = {operator.node_type: operator for operator in OPERATORS}
