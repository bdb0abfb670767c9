"""The kinds of standard nodes and of element types that several passes tell apart."""

import onnx_ir as ir

from trtconv.precisions import ENGINE_PRECISIONS, PRECISIONS, float_precision

FLOAT, HALF, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64
STORAGE = {name: ir.DataType(PRECISIONS[float_precision(name)].onnx_type) for name in ENGINE_PRECISIONS}
FLOATS = (*STORAGE.values(), ir.DataType.DOUBLE)
# In the metadata of a node that a rewrite made, and that half precision would spoil.
NEEDS_FP32 = "trtconv.needs_fp32"
# In that of a node which read or made a tensor near FP16's limits on the example of its export.
NEAR_LIMITS = "trtconv.near_fp16_limits"
# In that of a node which a NaN may reach, and which would drop it in an engine.
KEEPS_NAN = "trtconv.keeps_nan"
# In that of a node in a part of a model, which the rules for the whole model do not keep in FP32.
NOT_IN_FP32 = "trtconv.not_in_fp32"

# The nodes that only move data. Each list holds the one before it.
RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")  # The same elements in the same order.
PERMUTATIONS = (*RESHAPES, "DepthToSpace", "SpaceToDepth", "Transpose")  # The same elements.
SELECTIONS = (*PERMUTATIONS, "Expand", "Gather", "GatherElements", "GatherND", "Slice", "Split", "Tile")  # Some.
MOVES = (*SELECTIONS, "Concat")  # Elements of any input.
EXACT = (*MOVES, "Pad", "Shape", "Size")  # These round nothing.

# Each element of the result is made of the inputs' elements at its place, after broadcasting.
ELEMENTWISE = (
    "Abs", "Acos", "Add", "And", "Asin", "Atan", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor",
    "Cast", "CastLike", "Ceil", "Celu", "Clip", "Cos", "Cosh", "Div", "Dropout", "Elu", "Equal", "Erf", "Exp", "Expand",
    "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu",
    "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "PRelu",
    "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Sub",
    "Sum", "Swish", "Tan", "Tanh", "Where", "Xor",
)  # fmt: skip
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
