"""Multi-scale deformable attention as standard nodes.

It gathers the four corners itself. GridSample would need each level's size as a shape, and here those are only values.
"""

import numpy as np
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import edit
from trtconv.graph.precision.rules import FLOAT, NEEDS_FP32
from trtconv.operators.shapes import Dynamic, differ, require, require_rank, require_shape, show

OPSET = 13


def _check_shapes(value: ir.Value, sizes: ir.Value, starts: ir.Value, locations: ir.Value, weights: ir.Value) -> None:
    values, points = edit.shape_of(value) or (Dynamic(),) * 4, edit.shape_of(weights) or (Dynamic(),) * 5
    require_rank("value", values, 4)
    require_rank("attention_weights", points, 5)
    require_shape("attention_weights", points, (values[0], points[1], values[2], *points[3:]))
    require_shape("sampling_locations", edit.shape_of(locations), (*points, 2))
    require_shape("spatial_shapes", edit.shape_of(sizes), (points[3], 2))
    require_shape("level_start_index", edit.shape_of(starts), (points[3],))
    if (levels := edit.constant(sizes)) is not None:
        cells = int(levels.prod(-1).sum())
        require(not differ(cells, values[1]), f"spatial_shapes has {cells} cells, but value has shape {show(values)}")


def from_mmdeploy(node: ir.Node) -> ir.Value:
    """value [N, S, M, D], sizes [L, 2], starts [L], locations [N, Q, M, L, P, 2], weights [N, Q, M, L, P]."""
    if len(edit.inputs_of(node)) != 5:
        raise Error(
            "it needs the inputs value, spatial_shapes, level_start_index, sampling_locations and attention_weights."
        )
    value, sizes, starts, locations, weights = edit.inputs_of(node)
    _check_shapes(value, sizes, starts, locations, weights)
    emit = edit.Emitter(node)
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
    result = emit("Reshape", emit("Transpose", sums, perm=[0, 2, 1, 3, 4]), [0, 0, -1])
    edit.substitute(node.outputs[0], result)
    return result
