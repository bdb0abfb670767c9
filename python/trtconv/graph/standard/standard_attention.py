"""Multi-scale deformable attention as standard nodes.

It gathers the four corners itself. GridSample would need each level's size as a shape, and here those are only values.
"""

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import FLOAT, NEEDS_FP32
from trtconv.operators.spec import Arguments

OPSET = 13


def expand(emit: edit.Emitter, a: Arguments) -> ir.Value:
    """Our node. Each point is given a level of its own, since the levels may have different numbers of them."""
    emit.metadata = {NEEDS_FP32: "1"}
    level = np.repeat(np.arange(len(a.points_per_level)), a.points_per_level)
    sizes, starts = (emit("Gather", part, level) for part in (a.spatial_shapes, a.level_start_index))
    locations, weights = emit.cast(a.locations, FLOAT), emit.cast(a.weights, FLOAT)
    if a.reference is not None:
        levels, width = a.reference.shape[2:]
        reference = emit("Reshape", emit.cast(a.reference, FLOAT), [0, 0, 1, -1, 2])
        anchor = np.concatenate([np.arange(points) % a.anchors for points in a.points_per_level])
        pairs = level % levels * (width // 2) + anchor
        if a.anchors == 1 and width == 4:
            shares = np.float32(a.offset_scale / np.array(a.points_per_level)[level, None])
            steps = emit("Mul", locations, emit("Mul", emit("Gather", reference, pairs + 1, axis=3), shares))
        else:
            steps = emit("Div", locations, emit("Gather", emit.cast(sizes, FLOAT), [1, 0], axis=1))
        locations = emit("Add", emit("Gather", reference, pairs, axis=3), steps)
    weights = emit("Softmax", weights, axis=3) if a.softmax else weights
    return attend(emit, a.value, sizes, starts, emit("Unsqueeze", locations, [4]), emit("Unsqueeze", weights, [4]))


def expand_cameras(emit: edit.Emitter, a: Arguments) -> ir.Value:
    """Each level of each camera becomes a level. The axes are [N, Q, M, camera, L, P], and then (x, y)."""
    emit.metadata = {NEEDS_FP32: "1"}
    (anchors, cameras), (levels, points) = a.reference.shape[2:4], a.weights.shape[4:]
    reference = emit("Gather", emit.cast(a.reference, FLOAT), np.arange(points) % anchors, axis=2)
    locations = emit("Unsqueeze", emit("Transpose", reference, perm=[0, 1, 3, 2, 4]), [2, 4])
    if a.visible is None:
        inside = emit("And", emit("Greater", locations, 0.0), emit("Less", locations, 1.0))
        seen = emit("And", *(emit("Gather", inside, axis, axis=6) for axis in (0, 1)))
    else:
        seen = emit("Unsqueeze", emit.cast(a.visible, ir.DataType.BOOL), [2, 4, 5])
    if a.offset is not None:
        extents = emit("Unsqueeze", emit("Gather", emit.cast(a.spatial_shapes, FLOAT), [1, 0], axis=2), [2])
        locations = emit("Add", locations, emit("Div", emit("Unsqueeze", emit.cast(a.offset, FLOAT), [3]), extents))
    locations = emit("Where", emit("Unsqueeze", seen, [6]), locations, emit.constant(0, FLOAT))
    weights = emit("Where", seen, emit.cast(a.weights, FLOAT), emit.constant(0, FLOAT))
    locations = emit("Expand", locations, [a.value.shape[2], cameras, levels, points, 2])
    return attend(
        emit,
        a.value,
        emit("Reshape", a.spatial_shapes, [-1, 2]),
        emit("Reshape", a.level_start_index, [-1]),
        emit("Reshape", locations, [0, 0, 0, -1, points, 2]),
        emit("Reshape", weights, [0, 0, 0, -1, points]),
    )


def attend(
    emit: edit.Emitter, value: ir.Value, sizes: ir.Value, starts: ir.Value, locations: ir.Value, weights: ir.Value
) -> ir.Value:
    """value [N, S, M, D], sizes [L, 2], starts [L], locations [N, Q, M, L, P, 2], weights [N, Q, M, L, P]."""
    emit.metadata = {NEEDS_FP32: "1"}
    # From here on the axes are [N, M, Q, L, P, corner], and for a while (x, y) after those.
    extents = emit("Reshape", emit("Gather", emit.cast(sizes, FLOAT), [1, 0], axis=1), [-1, 1, 1, 2])
    locations = emit("Unsqueeze", emit("Transpose", emit.cast(locations, FLOAT), perm=[0, 2, 1, 3, 4, 5]), [5])
    at = emit("Sub", emit("Mul", locations, extents), 0.5)
    cells = emit("Add", emit("Floor", at), np.array([[0, 0], [1, 0], [0, 1], [1, 1]], np.float32))
    inside = emit("Min", emit("Max", cells, 0.0), emit("Sub", extents, 1.0))
    shares = emit(
        "Mul", emit("Sub", 1.0, emit("Abs", emit("Sub", at, cells))), emit.cast(emit("Equal", cells, inside), FLOAT)
    )
    x, y, x_share, y_share = (
        emit("Gather", pair, axis, axis=6) for pair in (emit.cast(inside, ir.DataType.INT64), shares) for axis in (0, 1)
    )
    widths, starts = (
        emit("Reshape", emit.cast(part, ir.DataType.INT64), [-1, 1, 1])
        for part in (emit("Gather", sizes, 1, axis=1), starts)
    )
    rows = emit("Reshape", emit("Add", emit("Add", emit("Mul", y, widths), x), starts), [0, 0, 0, -1, 1])
    weights = emit("Unsqueeze", emit("Transpose", emit.cast(weights, FLOAT), perm=[0, 2, 1, 3, 4]), [5])
    factors = emit("Reshape", emit("Mul", emit("Mul", x_share, y_share), weights), [0, 0, 0, -1, 1])

    emit.metadata = {}
    samples = emit("GatherND", emit("Transpose", value, perm=[0, 2, 1, 3]), rows, batch_dims=2)
    sums = emit("ReduceSum", emit("Mul", emit.cast(factors, value.dtype or FLOAT), samples), [3])
    return emit("Reshape", emit("Transpose", sums, perm=[0, 2, 1, 3, 4]), [0, 0, -1])
