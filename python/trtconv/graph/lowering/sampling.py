"""Sampling nodes that a TensorRT lacks or gets wrong, as gathers. Their positions stay in FP32."""

import functools
import itertools
from collections.abc import Sequence

import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import FLOAT
from trtconv.graph.lowering.site import Site, input_shape

_INT64 = ir.DataType.INT64
# The weights of cubic convolution with a = -0.75, as polynomials in the position's fraction.
_CUBIC = ((-0.75, 1.5, -0.75, 0.0), (1.25, -2.25, 0.0, 1.0), (-1.25, 1.5, 0.75, 0.0), (0.75, -0.75, 0.0, 0.0))
Tap = tuple[ir.Value, ir.Value]  # A whole position on one axis, and its weight.


def _size(emit: Site, x: ir.Value, axis: int) -> ir.Value:
    return emit("Gather", emit("Shape", x), axis)


def _clamp(emit: Site, position: ir.Value, size: ir.Value) -> ir.Value:
    return emit("Min", emit("Max", position, 0.0), emit("Sub", size, 1.0))


def _linear_taps(emit: Site, position: ir.Value) -> list[Tap]:
    low = emit("Floor", position)
    share = emit("Sub", position, low)
    return [(low, emit("Sub", 1.0, share)), (emit("Add", low, 1.0), share)]


def _sum_taps(emit: Site, x: ir.Value, rank: int, image: ir.Value, taps: Sequence[Sequence[Tap]]) -> ir.Value:
    """`taps` has those of each spatial axis. A tap outside `x` adds nothing. The result has its channels second."""
    moved = emit("Transpose", x, perm=[0, *range(2, rank), 1])
    rows = emit("Flatten", moved, axis=rank - 1)
    inside: list[list[Tap]] = []
    for axis, choices in enumerate(taps, 2):
        size = emit.cast(_size(emit, x, axis), FLOAT)
        inside.append([])
        for position, weight in choices:
            clamped = _clamp(emit, position, size)
            kept = emit("Mul", weight, emit.cast(emit("Equal", clamped, position), FLOAT))
            inside[-1].append((emit.cast(clamped, _INT64), kept))
    terms = []
    for corner in itertools.product(*inside):
        row = image
        for axis, (index, _) in enumerate(corner, 2):
            row = emit("Add", emit("Mul", row, _size(emit, x, axis)), index)
        weight = functools.reduce(functools.partial(emit, "Mul"), [weight for _, weight in corner])
        values = emit.cast(emit("Gather", rows, row), FLOAT)
        terms.append(emit("Mul", values, emit.over_axes("Unsqueeze", weight, [rank - 1])))
    total = functools.reduce(functools.partial(emit, "Add"), terms)
    return emit.cast(emit("Transpose", total, perm=[0, rank - 1, *range(1, rank - 1)]), x.dtype or FLOAT)


def _cubic_taps(emit: Site, position: ir.Value) -> list[Tap]:
    low = emit("Floor", position)
    share, taps = emit("Sub", position, low), []
    for step, coefficients in enumerate(_CUBIC, -1):
        weight = emit.constant(coefficients[0], FLOAT)
        for coefficient in coefficients[1:]:
            weight = emit("Add", emit("Mul", weight, share), coefficient)
        taps.append((emit("Add", low, float(step)), weight))
    return taps


def _pad(emit: Site, position: ir.Value, size: ir.Value, padding: str, aligned: bool) -> ir.Value:
    if padding == "reflection":  # A triangle wave, which is the identity between the first and the last edge.
        edge = 0.0 if aligned else 0.5
        period = emit("Mul", emit("Max", emit("Sub", size, 1.0), 1.0) if aligned else size, 2.0)
        shifted = emit("Add", position, edge)
        turns = emit("Mul", emit("Round", emit("Div", shifted, period)), period)
        position = emit("Sub", emit("Abs", emit("Sub", shifted, turns)), edge)
    return position if padding == "zeros" else _clamp(emit, position, size)


def is_volume_sample(node: ir.Node, _: Site) -> bool:
    return 5 in map(edit.rank_of, node.inputs)


def expand_grid_sample(node: ir.Node, emit: Site) -> None:
    (x, grid), taps = edit.inputs_of(node), []
    rank, mode = edit.rank_of(grid) or len(input_shape(node)), node.attributes.get_string("mode", "linear")
    padding, aligned = node.attributes.get_string("padding_mode", "zeros"), node.attributes.get_int("align_corners", 0)
    emit.keep_fp32()
    for axis in range(2, rank):
        size = emit.cast(_size(emit, x, axis), FLOAT)
        pad = functools.partial(_pad, emit, size=size, padding=padding, aligned=bool(aligned))
        coordinate = emit("Gather", emit.cast(grid, FLOAT), rank - 1 - axis, axis=rank - 1)
        share = emit("Mul", emit("Add", coordinate, 1.0), 0.5)
        position = emit("Mul", share, emit("Sub", size, 1.0)) if aligned else emit("Sub", emit("Mul", share, size), 0.5)
        if mode == "nearest":
            taps.append([(emit("Round", pad(position)), emit.constant(1, FLOAT))])
        elif "cubic" in mode:  # It pads each tap, where the others pad the position.
            taps.append([(pad(whole), weight) for whole, weight in _cubic_taps(emit, position)])
        else:
            taps.append(_linear_taps(emit, pad(position)))
    image = emit("Reshape", emit("Range", 0, _size(emit, x, 0), 1), [-1] + [1] * (rank - 2))
    emit.replace(_sum_taps(emit, x, rank, image, taps))


def has_known_axes(node: ir.Node, _: Site) -> bool:
    return edit.shape_of(node.inputs[1]) in ((4,), (5,))


def expand_affine_grid(node: ir.Node, emit: Site) -> None:
    theta, sizes = edit.inputs_of(node)
    axes, aligned = (2 if edit.shape_of(sizes) == (4,) else 3), node.attributes.get_int("align_corners", 0)
    emit.keep_fp32()

    def column(index: int) -> ir.Value:
        return emit("Reshape", emit("Gather", emit.cast(theta, FLOAT), index, axis=2), [-1, *[1] * axes, axes])

    grid = column(axes)
    for axis in range(axes):
        size = emit("Gather", sizes, axis + 2)
        count, last = emit.cast(size, FLOAT), emit.cast(emit("Sub", size, 1), FLOAT)
        twice = emit("Sub", emit("Mul", emit.cast(emit("Range", 0, size, 1), FLOAT), 2.0), last)
        steps = emit("Div", twice, emit("Max", last, 1.0) if aligned else count)
        steps = emit("Reshape", steps, [-1] + [1] * (axes - axis))
        grid = emit("Add", grid, emit("Mul", steps, column(axes - 1 - axis)))
    emit.replace(emit.cast(grid, theta.dtype or FLOAT))
