"""Each operator's inputs, attributes and shapes. ONNX nodes and PyTorch operators are both made from these."""

from trtconv.operators import attention, deformable, int8, masked, points, sparse, volumetric
from trtconv.operators.spec import Operator

_FAMILIES = (deformable, attention, masked, volumetric, sparse, points, int8)
OPERATORS = tuple(value for family in _FAMILIES for value in vars(family).values() if isinstance(value, Operator))
BY_NODE_TYPE = {operator.node_type: operator for operator in OPERATORS}
