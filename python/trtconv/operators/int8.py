"""Sparse layers in INT8, which `build` makes of those with Q/DQ pairs.

Packed rows hold four INT8 channels in each int32, padded with zeros to a multiple of 16 channels. TensorRT never
converts an int32 tensor, so they pass from layer to layer as they are. A value is its integer times a step.
"""

import math

from trtconv.operators import convolution
from trtconv.operators.shapes import fixed, require, require_rank, require_shape
from trtconv.operators.sparse import gathered_rows, joined_shape
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role

PACKED_ALIGNMENT = 16
MOST_PRODUCTS = (2**31 - 1) // 128**2
_COUNT, _PACKED = Port("count", Role.INDICES, optional=True), Port("packed", Role.INDICES)


def packed_words(channels: int) -> int:
    return -(-channels // PACKED_ALIGNMENT) * PACKED_ALIGNMENT // 4


def _resolve_quantize_rows(a: Arguments) -> Resolution:
    rows, channels = joined_shape(a)
    require(0 < a.step < math.inf, "'step' must be positive and finite")
    return [(rows, packed_words(fixed("the number of channels", channels)))], {}, None


# Rounds to even and saturates, as QuantizeLinear does.
QUANTIZE_ROWS = Operator(
    "quantize_rows",
    (Port("features", Role.FEATURES), _COUNT, Port("joined", Role.FEATURES, optional=True, after="step")),
    (_PACKED,),
    {"step": 1.0},
    _resolve_quantize_rows,
    version=2,
)


def _resolve_sparse_conv_int8(a: Arguments) -> Resolution:
    for name, rank in (("packed_features", 2), ("packed_weight", 3)):
        require_rank(name, getattr(a, name), rank)
    columns, taps, words = (fixed("the weight's size", size) for size in a.packed_weight)
    require(words % 4 == 0 and columns * taps * words > 0, "a packed row must have a multiple of 4 words")
    require(4 * taps * words <= MOST_PRODUCTS, "the weight is too large for sums in int32")
    require_shape("packed_features", a.packed_features, (a.packed_features[0], words))
    rows = gathered_rows(a, a.packed_features, taps)
    floats, packed = (rows, columns), (rows, packed_words(columns))
    convolution.check_fusion(a, floats)
    require_shape("packed_residual", a.packed_residual, packed)
    require(all(0 <= step < math.inf for step in (a.residual_step, a.output_step)), "a step is negative or not finite")
    require(a.packed_residual is None or a.residual_step > 0, "a packed residual needs a 'residual_step'")
    require(a.float_output or a.output_step > 0, "it needs 'float_output' or an 'output_step'")
    return [floats if a.float_output else (1, 1), packed if a.output_step else (1, 1)], {}, None


# `scale` includes the steps of the features and of the weight. An output that is not asked for has one undefined
# element.
SPARSE_CONV_INT8 = Operator(
    "sparse_conv_int8",
    (
        *(Port(name, Role.INDICES, optional=name == "map") for name in ("packed_features", "map", "packed_weight")),
        _COUNT,
        Port("residual", Role.FEATURES, optional=True, after="bias"),
        Port("packed_residual", Role.INDICES, optional=True, after="residual"),
        *convolution.FUSED_INPUTS[:2],
        Port("order", Role.INDICES, optional=True, after="float_output"),
    ),
    (*convolution.OUTPUT, _PACKED),
    {
        **convolution.ACTIVATION,
        "residual_step": 0.0,
        "output_step": 0.0,
        "float_output": 1,
        "lines": 0,
        "usual_rows": 0,
    },
    _resolve_sparse_conv_int8,
    version=3,
    trains=False,
)
