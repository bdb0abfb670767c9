"""Numbers as int32 digits that sort as they do, which is what UniqueRows takes."""

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import FLOAT, FLOATS, INT32, INT64, NEEDS_FP32
from trtconv.graph.rows.padding import RowEmitter
from trtconv.graph.rows.sizes import LARGEST_INT32

_DIGIT = 2**30
_SINGLE = np.finfo(np.float32)
_EXPONENTS = np.arange(_SINGLE.minexp, _SINGLE.maxexp)


def digits(emit: RowEmitter, x: ir.Value) -> list[ir.Value]:
    """The most significant first, each of the shape of `x`. None at all for a type that has no exact ones."""
    if x.dtype in FLOATS:  # An engine computes FP64 in FP32 anyway.
        return [_bits(emit, x)] if x.dtype != ir.DataType.DOUBLE or emit.shared.is_for_engine else []
    if x.dtype in (None, ir.DataType.STRING, ir.DataType.UINT32, ir.DataType.UINT64):
        return []
    if x.dtype != INT64:
        return [emit.cast(x, INT32)]
    low, high = emit.sizes.numbers(emit.sizes.range(x))
    largest, found = min(max(-low - 1, high), 2**63), list[ir.Value]()
    while largest > LARGEST_INT32:  # Division is towards zero, so all digits have the number's sign.
        upper = emit("Div", x, _DIGIT)
        x, found, largest = upper, [emit("Sub", x, emit("Mul", upper, _DIGIT)), *found], largest // _DIGIT
    return [emit.cast(digit, INT32) for digit in (x, *found)]


def finite(emit: edit.Emitter, x: ir.Value) -> ir.Value:
    """Finite floats in the same order. Halving the numbers leaves room beyond them for infinities and NaN."""
    wide, most = emit.cast(x, FLOAT), float(_SINGLE.max)
    halves = emit("Max", emit("Min", emit("Mul", wide, 0.5), 0.75 * most), -0.75 * most)
    return emit("Where", is_nan(emit, wide), emit.constant(0.875 * most, FLOAT), halves)


def is_nan(emit: edit.Emitter, x: ir.Value) -> ir.Value:
    result = emit("IsNaN", x)
    result.type = ir.TensorType(ir.DataType.BOOL)
    return result


def _bits(emit: RowEmitter, x: ir.Value) -> ir.Value:
    """The bits of the magnitude in FP32, with the number's sign. NaN is the largest.

    TensorRT cannot reinterpret a float. A logarithm finds the exponent to within one, a comparison corrects it, and a
    product with a power of two, which is exact, gives the mantissa.
    """
    outer = emit.metadata
    emit.metadata = outer | {NEEDS_FP32: "1"}
    x = emit.cast(x, FLOAT)
    missing, scales = is_nan(emit, x), emit.constant(np.ldexp(2.0, -_EXPONENTS), FLOAT)
    magnitude = emit("Where", missing, emit.constant(0, FLOAT), emit("Abs", x))
    finite = emit("Min", magnitude, float(_SINGLE.max))
    guess = emit("Mul", emit("Log", emit("Max", finite, float(_SINGLE.tiny))), 1 / float(np.log(2)))
    exponent = emit.clamped(emit.cast(emit("Sub", guess, float(_SINGLE.minexp)), INT32), len(_EXPONENTS))
    scaled = emit("Mul", finite, emit("Gather", scales, exponent))  # From 2 to 4, if the exponent is right.
    below_four, below_two = (emit.cast(emit("Less", scaled, end), INT32) for end in (4.0, 2.0))
    step = emit("Sub", emit("Sub", np.int32(1), below_four), below_two)
    exponent = emit.clamped(emit("Add", exponent, step), len(_EXPONENTS))
    mantissa = emit("Mul", emit("Mul", finite, emit("Gather", scales, exponent)), 2.0 ** (_SINGLE.nmant - 1))
    bits = emit("Add", emit("Mul", exponent, np.int32(2**_SINGLE.nmant)), emit.cast(mantissa, INT32))
    bits = emit("Add", bits, emit.cast(emit("Greater", magnitude, float(_SINGLE.max)), INT32))
    signed = emit("Where", emit("Less", x, 0.0), emit("Sub", np.int32(0), bits), bits)
    emit.metadata = outer
    return emit("Where", missing, np.int32(LARGEST_INT32), signed)
