"""Sparse voxel tensors: rows of features and coordinates, of which a count says how many are real.

An absent count means all rows. What the other rows of an output hold is not defined.
"""

import math

from trtconv.errors import quoted
from trtconv.operators import convolution
from trtconv.operators.packing import Packing
from trtconv.operators.shapes import Shape, fixed, require, require_rank, require_shape, show
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role

RULES = ("spconv", "minkowski")
_FEATURES, _COORDINATES, _MAP = (
    Port("features", Role.FEATURES),
    Port("coordinates", Role.INDICES),
    Port("map", Role.INDICES),
)
_COUNT = Port("count", Role.INDICES, optional=True)
# Zero, or the number of rows that were needed if the capacity was less.
_OVERFLOW = Port("overflow", Role.INDICES)


def _check_sites(name: str, coordinates: Shape, count: Shape | None, rank: int) -> None:
    require_rank(name, coordinates, 2)
    require_shape(name, coordinates, (coordinates[0], rank + 1))
    require_shape("count", count, (1,))


def _resolve_voxelize(a: Arguments) -> Resolution:
    require_rank("points", a.points, 3)
    require(fixed("the number of features", a.points[2]) >= 3, f"points has shape {show(a.points)}, without x, y and z")
    require_shape("lengths", a.lengths, a.points[:1])
    convolution.required_list(a, "spatial_shape", 3)
    require(
        len(a.corner) == len(a.voxel_size) == 3 and min(a.voxel_size) > 0,
        "the grid needs a corner and three positive sizes",
    )
    require(min(a.capacity, a.max_points) >= 0, "'capacity' and 'max_points' cannot be negative")
    rows = a.capacity or a.points[0] * a.points[1]
    return [(rows, a.points[2]), (rows, 4), (1,), (1,)], {}, None


VOXELIZE = Operator(
    "voxelize",
    (Port("points", Role.FLOATS), Port("lengths", Role.INDICES, optional=True)),
    (Port("features", Role.FLOATS), _COORDINATES, Port("count", Role.INDICES), _OVERFLOW),
    {"spatial_shape": (), "corner": (0.0, 0.0, 0.0), "voxel_size": (1.0, 1.0, 1.0), "max_points": 0, "capacity": 0},
    _resolve_voxelize,
    arguments="points lengths spatial_shape corner voxel_size max_points capacity",
)


def _resolve_sparse_sites(a: Arguments) -> Resolution:
    rank = len(convolution.required_list(a, "kernel_shape", 2, 3))
    convolution.complete_window(a, rank)
    convolution.complete_list(a, "spatial_shape", rank, 1)
    require(a.rule in RULES, f"'rule' is '{a.rule}', but must be one of {quoted(RULES)}")
    require(a.capacity >= 0, "'capacity' cannot be negative")
    _check_sites("coordinates", a.coordinates, a.count, rank)
    rows = a.coordinates[0] if a.rule == "minkowski" else a.capacity or (a.like or a.coordinates)[0] * 2
    return [(rows, rank + 1), (1,), (1,)], {}, None


# `spatial_shape` is the output's. Without a `capacity`, the output has twice the rows of `like`, the network's input.
SPARSE_SITES = Operator(
    "sparse_sites",
    (_COORDINATES, _COUNT, Port("like", Role.INDICES, optional=True)),
    (Port("output", Role.INDICES), Port("output_count", Role.INDICES), _OVERFLOW),
    {"kernel_shape": (), **convolution.WINDOW, "spatial_shape": (), "rule": "spconv", "capacity": 0},
    _resolve_sparse_sites,
    arguments="coordinates count like kernel_shape strides pads dilations spatial_shape rule capacity",
)


def _resolve_sparse_map(a: Arguments) -> Resolution:
    kernel = convolution.required_list(a, "kernel_shape", 2, 3)
    convolution.complete_window(a, len(kernel))
    _check_sites("inputs", a.inputs, a.input_count, len(kernel))
    _check_sites("outputs", a.outputs, a.output_count, len(kernel))
    return [(math.prod(kernel), a.outputs[0])], {}, None


# Tap k of output q reads q * stride - pad + k * dilation. Transposed, q is the input and that is the output.
SPARSE_MAP = Operator(
    "sparse_map",
    (
        Port("inputs", Role.INDICES),
        Port("outputs", Role.INDICES),
        Port("input_count", Role.INDICES, optional=True),
        Port("output_count", Role.INDICES, optional=True),
    ),
    (_MAP,),
    {"kernel_shape": (), **convolution.WINDOW, "transposed": 0},
    _resolve_sparse_map,
    arguments="inputs outputs input_count output_count kernel_shape strides pads dilations transposed",
)


def _check_gather(a: Arguments) -> None:
    require_rank("features", a.features, 2)
    require_rank("map", a.map, 2)
    require_shape("count", a.count, (1,))


def _resolve_sparse_conv(a: Arguments) -> Resolution:
    _check_gather(a)
    weight = columns, taps, channels = convolution.fixed_weight(a, 3)
    require_shape("features", a.features, (a.features[0], channels))
    require_shape("map", a.map, (taps, a.map[1]))
    convolution.check_fusion(a, (a.map[1], columns))
    return [(a.map[1], columns)], {"input_channels": channels}, Packing(weight, (0, 1, 2), weight)


# `weight` is [output channel, tap, input channel], and `count` is the output's.
SPARSE_CONV = Operator(
    "sparse_conv",
    (_FEATURES, _MAP, Port("weight", Role.WEIGHTS), _COUNT, *convolution.FUSED_INPUTS),
    convolution.OUTPUT,
    convolution.ACTIVATION,
    _resolve_sparse_conv,
    arguments="features map weight count scale bias residual activation alpha",
    additions=(convolution.SILU,),
)


def _resolve_sparse_pool(a: Arguments) -> Resolution:
    _check_gather(a)
    return [(a.map[1], a.features[1])], {}, None


SPARSE_POOL = Operator(
    "sparse_pool",
    (_FEATURES, _MAP, _COUNT),
    convolution.OUTPUT,
    {},
    _resolve_sparse_pool,
    arguments="features map count",
)


def _resolve_to_dense(a: Arguments) -> Resolution:
    sizes = convolution.required_list(a, "spatial_shape", 2, 3)
    _check_sites("coordinates", a.coordinates, a.count, len(sizes))
    require_rank("features", a.features, 2)
    require_shape("features", a.features, (a.coordinates[0], a.features[1]))
    require(a.batch_size >= 0, "'batch_size' cannot be negative")
    return [(a.batch_size, a.features[1], *sizes)], {}, None


TO_DENSE = Operator(
    "to_dense",
    (_FEATURES, _COORDINATES, _COUNT),
    convolution.OUTPUT,
    {"batch_size": 1, "spatial_shape": ()},
    _resolve_to_dense,
    arguments="features coordinates count batch_size spatial_shape",
)
