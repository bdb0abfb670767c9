"""Numbers as int32 digits that sort as they do, which is what SortRows and UniqueRows take."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import FLOAT, FLOATS, INT32, INT64
from trtconv.graph.rows.padding import RowEmitter
from trtconv.graph.rows.sizes import LARGEST_INT32
from trtconv.operators.serialised import FLOAT_KEYS

_DIGIT = 2**30


class Keys(NamedTuple):
    digits: list[ir.Value]  # The most significant first, each of the numbers' shape.
    leading_bits: int = 32  # That the first one needs, with its sign.


def of(emit: RowEmitter, x: ir.Value) -> Keys | None:
    """None for a type that has no exact ones. An engine computes FP64 in FP32 anyway."""
    if x.dtype in FLOATS and (x.dtype != ir.DataType.DOUBLE or emit.shared.is_for_engine):
        return Keys(emit.ours(FLOAT_KEYS, input=emit.cast(x, FLOAT)))
    if x.dtype in (None, ir.DataType.DOUBLE, ir.DataType.STRING, ir.DataType.UINT32, ir.DataType.UINT64):
        return None
    if x.dtype != INT64:
        return Keys([emit.cast(x, INT32)])
    low, high = emit.sizes.numbers(emit.sizes.range(x))
    largest, found = min(max(-low - 1, high), 2**63), list[ir.Value]()
    while largest > LARGEST_INT32:  # Division is towards zero, so all digits have the number's sign.
        upper = emit("Div", x, _DIGIT)
        x, found, largest = upper, [emit("Sub", x, emit("Mul", upper, _DIGIT)), *found], largest // _DIGIT
    return Keys([emit.cast(digit, INT32) for digit in (x, *found)], max(int(largest), 0).bit_length() + 1)


def finite(emit: edit.Emitter, x: ir.Value) -> ir.Value:
    """Finite floats in the same order. Halving the numbers leaves room beyond them for infinities and NaN."""
    wide, most = emit.cast(x, FLOAT), float(np.finfo(np.float32).max)
    halves = emit("Max", emit("Min", emit("Mul", wide, 0.5), 0.75 * most), -0.75 * most)
    return emit("Where", is_nan(emit, wide), emit.constant(0.875 * most, FLOAT), halves)


def is_nan(emit: edit.Emitter, x: ir.Value) -> ir.Value:
    result = emit("IsNaN", x)
    result.type = ir.TensorType(ir.DataType.BOOL)
    return result
