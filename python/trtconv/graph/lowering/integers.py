"""Integer nodes that parsers lack, as exact integer arithmetic."""

import functools
import itertools
import operator

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import INT32, INT64, MOVES, SELECTIONS
from trtconv.graph.lowering.site import Site

BITWISE = ("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
_BITS = "trtconv.bits"  # In a value's `meta`: the bits that its elements may have, negative if the sign is among them.
_LONGEST_LOOP = 4096
_DEEPEST = 16  # How far back the bits of a tensor are looked for.


def possible_bits(value: ir.Value, depth: int = _DEEPEST) -> int:
    """Every bit that some element may have. With the sign bit it is negative, and -1 says nothing."""
    if _BITS not in value.meta:
        if (array := edit.constant(value)) is not None and array.dtype.kind in "biu":
            value.meta[_BITS] = int(np.bitwise_or.reduce(array, None))
        elif not depth:
            return -1
        else:
            found, dtype = _bits_after(value.producer(), depth - 1), value.dtype or INT64
            most = 1 if dtype == ir.DataType.BOOL else int(dtype.max) if dtype.is_integer() else -1
            whole = most if dtype == ir.DataType.BOOL or (dtype.is_integer() and not dtype.is_signed()) else -1
            value.meta[_BITS] = found if 0 <= found <= most and dtype != ir.DataType.BOOL else whole
    return int(value.meta[_BITS])


def _bits_after(node: ir.Node | None, depth: int) -> int:
    if node is None or not edit.is_op(node, "Add", "Cast", "Div", "Mul", "Where", *BITWISE, *MOVES):
        return -1
    inputs = edit.inputs_of(node)[: 1 if node.op_type in SELECTIONS else None][node.op_type == "Where" :]
    given = [possible_bits(value, depth) for value in inputs]
    if node.op_type in ("Div", "Mul"):
        for bits, factor in ((given[0], inputs[1]), (given[1], inputs[0]))[: 1 + (node.op_type == "Mul")]:
            if bits >= 0 and (power := power_of_two(factor)):
                return bits * power if node.op_type == "Mul" else bits // power
        return -1
    if node.op_type == "BitwiseNot" or (node.op_type == "Add" and given[0] & given[1]):
        return -1
    return functools.reduce(operator.and_ if node.op_type == "BitwiseAnd" else operator.or_, given)


def power_of_two(value: ir.Value) -> int | None:
    array = edit.constant(value)
    number = int(array.item()) if array is not None and array.size == 1 and array.dtype.kind in "iu" else 0
    return number if number > 0 and number.bit_count() == 1 else None


def split_sign(emit: Site, x: ir.Value, is_signed: bool = True) -> tuple[ir.Value, ir.Value]:
    """The sign bit, and the others. A division of those rounds down on every TensorRT."""
    zero = emit.constant(0, x.dtype)
    if not is_signed:
        return zero, x
    sign = emit("Where", emit("Less", x, zero), emit.constant((x.dtype or INT64).min, x.dtype), zero)
    return sign, emit("Sub", x, sign)


def expand_bitwise(node: ir.Node, emit: Site, widest: ir.DataType = INT64) -> None:
    """In two's complement. Or and Xor follow from And, which looks only at the bits that both operands may have."""
    given, bits = edit.inputs_of(node), possible_bits(node.outputs[0])
    dtype = given[0].dtype or INT64
    wide = widest if dtype == INT64 else INT32
    operands = [emit.cast(value, wide) for value in given]
    if node.op_type == "BitwiseNot":
        result = emit("Sub", emit.constant(-1, wide), operands[0])
    elif not possible_bits(given[0]) & possible_bits(given[1]) and node.op_type != "BitwiseAnd":
        result = emit("Add", *operands)
    else:
        result = both = _and(emit, given, operands)
        if node.op_type != "BitwiseAnd":
            second = operands[1] if node.op_type == "BitwiseOr" else emit("Sub", operands[1], both)
            result = emit("Add", emit("Sub", operands[0], both), second)
    emit.replace(result := emit.cast(result, dtype))
    result.meta[_BITS] = bits


def _and(emit: Site, given: list[ir.Value], operands: list[ir.Value]) -> ir.Value:
    wide, possible = operands[0].dtype or INT64, [*map(possible_bits, given)]
    common, width = possible[0] & possible[1], wide.bitwidth - 1
    places = [place for place in range(width) if common >> place & 1]
    signs, lows = zip(*(split_sign(emit, x, bits < 0) for x, bits in zip(operands, possible, strict=True)), strict=True)
    terms = [emit("Max", *signs)] if common < 0 else []
    masks = [
        index for index, value in enumerate(given) if edit.constant(value) is not None and edit.shape_of(value) == ()
    ]
    if masks:  # A run of the mask's bits is the difference of two roundings.
        low, mask = lows[1 - masks[0]], possible[masks[0]]

        def rounded(place: int) -> ir.Value:
            power = emit.constant(2**place, wide)
            return emit("Mul", emit("Div", low, power), power) if place else low

        edges = [place for place in range(width) if (mask ^ mask << 1) >> place & 1]
        for start, end in itertools.zip_longest(edges[::2], edges[1::2]):
            terms.append(rounded(start) if end is None else emit("Sub", rounded(start), rounded(end)))
        return functools.reduce(functools.partial(emit, "Add"), terms or [emit("Sub", low, low)])
    # The bits lie along a new axis. A sum may be made in doubles, so each has at most 32.
    powers, two = 2 ** np.array(places or [0], wide.numpy()), emit.constant(2, wide)
    spread = [emit.over_axes("Unsqueeze", low, [-1]) for low in lows]
    for half in filter(len, (powers[powers <= 2**30], powers[powers > 2**30])):
        bits = emit("Mul", *(emit("Mod", emit("Div", low, half), two) for low in spread))
        terms.append(emit.over_axes("ReduceSum", emit("Mul", bits, half), [-1], keepdims=0))
    return functools.reduce(functools.partial(emit, "Add"), terms)


def expand_power(node: ir.Node, emit: Site) -> None:
    """Squares and multiplies. Only 0 and ±1 have a power past the 63rd, and only ±1 a negative one other than 0."""
    base, given = edit.inputs_of(node)
    dtype, fixed = base.dtype or INT64, edit.constant(given)
    zero, one, two, most = (emit.constant(number, dtype) for number in (0, 1, 2, 62))
    exponent, steps = emit.cast(given, dtype), 6
    if fixed is not None and fixed.size and fixed.min() >= 0 and fixed.max() < 64:
        steps = max(int(fixed.max()).bit_length(), 1)
    else:
        base = emit(
            "Where", emit("And", emit("Less", exponent, zero), emit("Greater", emit("Abs", base), one)), zero, base
        )
        exponent = emit("Min", emit("Abs", exponent), emit("Add", emit("Mod", exponent, two), most))
    result = one
    for _ in range(steps):
        result = emit("Mul", result, emit("Where", emit("Equal", emit("Mod", exponent, two), one), base, one))
        base, exponent = emit("Mul", base, base), emit("Div", exponent, two)
    emit.replace(result)


def is_long_count(node: ir.Node, _: Site) -> bool:
    """A plain running sum of a vector of integers."""
    (length, *more), x = edit.shape_of(node.inputs[0]) or (None,), edit.inputs_of(node)[0]
    is_long = not more and isinstance(length, int) and length > _LONGEST_LOOP
    return is_long and x.dtype in (INT32, INT64) and not any(edit.attributes_of(node).values())


def sum_by_doubling(node: ir.Node, emit: Site) -> None:
    """Each step adds the sums that lie twice as far back as those of the step before."""
    sums = edit.inputs_of(node)[0]
    (length,), zero = edit.shape_of(sums) or (), emit.constant(0, sums.dtype)
    for distance in (2**step for step in range((length - 1).bit_length())):
        earlier = emit("Concat", emit("Expand", zero, [distance]), emit("Slice", sums, [0], [-distance]), axis=0)
        sums = emit("Add", sums, earlier)
    emit.replace(sums)
