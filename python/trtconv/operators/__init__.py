"""Each operator's inputs, attributes and shapes. ONNX nodes and PyTorch operators are both made from these."""

from trtconv.operators import (
    arithmetic,
    attention,
    boxes,
    cameras,
    deformable,
    groups,
    int8,
    integers,
    masked,
    points,
    serialised,
    sparse,
    volumetric,
)
from trtconv.operators.spec import Operator

_FAMILIES = (
    deformable,
    attention,
    masked,
    volumetric,
    sparse,
    points,
    serialised,
    integers,
    boxes,
    cameras,
    int8,
    groups,
    arithmetic,
)
BY_NODE_TYPE = {x.node_type: x for family in _FAMILIES for x in vars(family).values() if isinstance(x, Operator)}
# Those that PyTorch and a portable file have.
OPERATORS = tuple(operator for operator in BY_NODE_TYPE.values() if operator.portable)
