"""The small plugins of BEVFormer's and VAD's deployments, as standard nodes."""

import math

import numpy as np
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import edit
from trtconv.graph.importing.foreign_deform import all_inputs, replaced, required
from trtconv.graph.kinds import FLOAT, INT32, INT64, NEEDS_FP32
from trtconv.operators.shapes import fixed, is_static, require, require_rank, show

OPSET = 16  # The first with GridSample.
_LARGEST_MATRIX = 16


def from_inverse(node: ir.Node) -> ir.Value:
    """Gauss-Jordan elimination with partial pivoting, in FP32. A singular matrix gives infinities or NaN."""
    emit, (x,) = edit.Emitter(node), all_inputs(node, "input")
    shape = edit.shape_of(x) or ()
    if len(shape) < 2 or not is_static(shape[-2:]) or not 0 < shape[-2] == shape[-1] <= _LARGEST_MATRIX:
        raise Error(
            f"its input has shape {show(shape)}, but must hold square matrices of up to {_LARGEST_MATRIX} rows."
        )
    emit.metadata, size = {NEEDS_FP32: "1"}, shape[-1]
    rows, matrices = np.arange(size)[:, None], emit("Reshape", emit.cast(x, FLOAT), [-1, size, size])
    both = emit("Concat", matrices, emit("Expand", np.eye(size, dtype=np.float32), emit("Shape", matrices)), axis=2)
    for k in range(size):
        best = emit("ArgMax", emit("Abs", emit("Slice", both, [k, k], [size, k + 1], [1, 2])), axis=1)
        best.type = ir.TensorType(INT64)
        is_best = emit("Equal", best, rows - k)
        pivot = emit("ReduceSum", emit("Where", is_best, both, np.float32(0)), [1])
        pivot = emit("Div", pivot, emit("Gather", pivot, [k], axis=2))
        both = emit("Where", is_best, emit("Gather", both, [k], axis=1), both)
        both = emit("Where", rows == k, pivot, emit("Sub", both, emit("Mul", emit("Gather", both, [k], axis=2), pivot)))
    inverse = emit("Reshape", emit("Slice", both, [size], [2 * size], [2]), emit("Shape", x))
    return replaced(node, emit.cast(inverse, x.dtype or FLOAT))


def from_rotate(node: ir.Node) -> ir.Value:
    """torchvision's `rotate` of [C, H, W], by an angle in degrees about a centre (x, y) in pixels."""
    emit, mode = edit.Emitter(node), required(edit.attributes_of(node), "interpolation")
    image, angle, centre = all_inputs(node, "image", "angle", "center")
    require(mode in (0, 1), f"'interpolation' is {mode!r}, but must be 0 for bilinear or 1 for nearest")
    if (shape := edit.shape_of(image)) is not None:
        require_rank("image", shape, 3)
    extent, centre = emit("Gather", emit("Shape", image), [2, 1]), emit.cast(centre, FLOAT)
    radians = emit("Mul", emit("Reshape", emit.cast(angle, FLOAT), [1]), math.pi / 180)
    cosine, sine = emit("Cos", radians), emit("Sin", radians)
    grid = centre
    for axis, direction in enumerate(((cosine, sine), (emit("Neg", sine), cosine))):
        pixels = emit("Add", emit.cast(emit("Range", 0, emit("Gather", extent, axis), 1), FLOAT), 0.5)
        pixels = emit("Reshape", emit("Sub", pixels, emit("Gather", centre, axis)), [1, -1, 1, 1] if axis else [-1, 1])
        grid = emit("Add", grid, emit("Mul", pixels, emit("Concat", *direction, axis=0)))
    grid = emit("Sub", emit("Div", emit("Mul", grid, 2.0), emit.cast(extent, FLOAT)), 1.0)
    batch = emit("Unsqueeze", emit.cast(image, FLOAT), [0])
    sampled = emit("GridSample", batch, grid, **({"mode": "nearest"} if mode else {}))
    return replaced(node, emit.cast(emit("Squeeze", sampled, [0]), image.dtype or FLOAT))


def from_select_and_pad(node: ir.Node) -> ir.Value:
    """Of [B, Q, C], each frame's first P rows whose flag is set, and after them copies of the row `invalid`."""
    emit, places = edit.Emitter(node), required(edit.attributes_of(node), "P")
    rows, flags, invalid = all_inputs(node, "features", "flags", "invalid")
    require(isinstance(places, int) and places > 0, f"'P' is {places!r}, but must be a positive integer")
    if (shape := edit.shape_of(rows)) is not None:
        require_rank("features", shape, 3)
    kept, sizes = emit.cast(emit("Reshape", flags, [0, 0, 1]), ir.DataType.BOOL), emit("Shape", rows)
    before = emit("Min", emit("CumSum", emit.cast(kept, INT32), 1, exclusive=1), np.int32(places))
    targets = emit("Expand", emit("Where", kept, before, np.int32(places)), sizes)  # One more row takes the others.
    base = emit("Expand", invalid, emit("Add", sizes, [0, places + 1, 0]))  # TensorRT wants no fewer rows than indices.
    return replaced(node, emit("Slice", emit("ScatterElements", base, targets, rows, axis=1), [0], [places], [1]))


def from_qkv(node: ir.Node) -> ir.Value:
    """Scaled dot-product attention of [B, tokens, C]."""
    emit, (query, key, value) = edit.Emitter(node), all_inputs(node, "query", "key", "value")
    require_rank("query", shape := edit.shape_of(query) or (), 3)
    scaled = emit("Mul", query, fixed("the number of channels", shape[2]) ** -0.5)
    shares = emit("Softmax", emit("MatMul", scaled, emit("Transpose", key, perm=[0, 2, 1])), axis=2)
    return replaced(node, emit("MatMul", shares, value))
