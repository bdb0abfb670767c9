"""Sparse voxel tensors: rows of features and coordinates, of which a count says how many are real.

An absent count means all rows. What the other rows of an output hold is not defined.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from trtconv.errors import quoted
from trtconv.operators import convolution
from trtconv.operators.packing import CHANNEL_ALIGNMENT, Packing
from trtconv.operators.shapes import Dim, Shape, fixed, is_static, require, require_rank, require_shape, show, unknown
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role

RULES = ("spconv", "minkowski")
ROW_FUNCTIONS = ("none", "layer_norm", "elu", "sigmoid", "tanh", "hardswish")
# As a capacity: the CPU sizes each frame exactly, and a build chooses the number.
OPEN = -1
MOST_SORTED_TAPS = 31
LINE_TAPS = 3
MOST_CELLS = 2**31 - 65
_FEATURES, _OUTPUT = Port("features", Role.FEATURES), Port("output", Role.FEATURES)
_COORDINATES = Port("coordinates", Role.INDICES).counted_by("count")
_MAP = Port("map", Role.INDICES).counted_by("count", axis=1)
# The input of a layer that gathers rows by a map. Its own `count` is the output's.
_GATHERED = _FEATURES.counted_by("input_count", of_map=True)
_COUNT = Port("count", Role.INDICES, optional=True)
# Zero, or the number of rows that were needed if the capacity was less.
_OVERFLOW = Port("overflow", Role.INDICES)


def _check_sites(name: str, coordinates: Shape, count: Shape | None, rank: int) -> None:
    require_rank(name, coordinates, 2)
    require_shape(name, coordinates, (coordinates[0], rank + 1))
    require_shape("count", count, (1,))


def _check_choice(a: Arguments, name: str, choices: tuple[str, ...]) -> None:
    require(getattr(a, name) in choices, f"'{name}' is '{getattr(a, name)}', but must be one of {quoted(choices)}")


def _check_points(a: Arguments) -> None:
    require_rank("points", a.points, 3)
    require(fixed("the number of features", a.points[2]) >= 3, f"points has shape {show(a.points)}, without x, y and z")
    require_shape("lengths", a.lengths, a.points[:1])
    convolution.required_list(a, "spatial_shape", 3)
    require(
        len(a.corner) == len(a.voxel_size) == 3 and min(a.voxel_size) > 0,
        "the grid needs a corner and three positive sizes",
    )
    require(min(a.capacity, a.max_points) >= 0, "'capacity' and 'max_points' cannot be negative")


def _resolve_voxelize(a: Arguments) -> Resolution:
    _check_points(a)
    rows = a.capacity or a.points[0] * a.points[1]
    return [(rows, a.points[2]), (rows, 4), (1,), (1,)], {}, None


VOXELIZE = Operator(
    "voxelize",
    (
        Port("points", Role.FLOATS).counted_by("lengths", axis=1, per_cloud=True),
        Port("lengths", Role.INDICES, optional=True),
    ),
    (Port("features", Role.FLOATS).counted_by("count"), _COORDINATES, Port("count", Role.INDICES), _OVERFLOW),
    {"spatial_shape": (), "corner": (0.0, 0.0, 0.0), "voxel_size": (1.0, 1.0, 1.0), "max_points": 0, "capacity": 0},
    _resolve_voxelize,
)


def _resolve_hard_voxelize(a: Arguments) -> Resolution:
    _check_points(a)
    require(a.max_points >= 1 and a.keep_voxels >= 0, "'max_points' must be positive, and 'keep_voxels' not negative")
    clouds, length, width = a.points
    rows = a.capacity or clouds * (a.keep_voxels or length)
    return [(rows, a.max_points, width), (rows, 4), (rows,), (clouds, length), (1,), (1,)], {}, None


# Each voxel has its first `max_points` points, and then zeros. With `keep_voxels`, the voxels are in the order of their
# first points, and each cloud keeps so many. A point that is in none of them has the voxel -1.
HARD_VOXELIZE = Operator(
    "hard_voxelize",
    VOXELIZE.inputs,
    (
        Port("voxels", Role.FLOATS).counted_by("count"),
        _COORDINATES,
        Port("sizes", Role.INDICES).counted_by("count"),
        Port("voxel_of_point", Role.INDICES).counted_by("lengths", axis=1, per_cloud=True),
        *VOXELIZE.outputs[-2:],
    ),
    {**VOXELIZE.defaults, "max_points": 1, "keep_voxels": 0},
    _resolve_hard_voxelize,
)


def can_grow(attributes: Mapping[str, Any]) -> bool:
    """Whether a SparseSites node can give more rows than it takes, and so needs a capacity."""
    return bool(attributes["rule"] == "spconv" or attributes["transposed"])


def has_capacity(attributes: Mapping[str, Any]) -> bool:
    """Any other SparseSites node may be given one too, to save memory."""
    return can_grow(attributes) or attributes["capacity"] > 0


def reach(attributes: Mapping[str, Any], extent: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """Along each axis, over how many outputs of a SparseSites node a box of inputs of this extent can spread."""
    kernel = attributes["kernel_shape"]
    ones = (1,) * len(kernel)
    windows = zip(extent or ones, kernel, attributes["strides"] or ones, attributes["dilations"] or ones, strict=True)
    if attributes["transposed"]:
        return tuple((e - 1) * s + (k - 1) * d + 1 for e, k, s, d in windows)
    return tuple((e - 1 + (k - 1) * d) // s + 1 for e, k, s, d in windows)


def growth(attributes: Mapping[str, Any]) -> int:
    """The most outputs that one input of a SparseSites node can make."""
    return math.prod(map(min, attributes["kernel_shape"], reach(attributes)))


def _resolve_sparse_sites(a: Arguments) -> Resolution:
    rank = len(convolution.required_list(a, "kernel_shape", 2, 3, 4))
    convolution.complete_window(a, rank)
    convolution.complete_list(a, "spatial_shape", rank, 1)
    _check_choice(a, "rule", RULES)
    require(a.capacity >= OPEN and a.batch_size >= 0, "'capacity' cannot be below -1, nor 'batch_size' negative")
    _check_sites("coordinates", a.coordinates, a.count, rank)
    rows = unknown() if a.capacity == OPEN else a.capacity or (a.like or a.coordinates)[0] * 2
    return [(rows if has_capacity(vars(a)) else a.coordinates[0], rank + 1), (1,), (1,)], {}, None


# `spatial_shape` is the output's. Without a `capacity`, the output has twice the rows of `like`, the network's input.
# Transposed, input q makes q * stride - pad + k * dilation. `batch_size` only helps to choose an open capacity.
SPARSE_SITES = Operator(
    "sparse_sites",
    (_COORDINATES, _COUNT, Port("like", Role.INDICES, optional=True)),
    (Port("output", Role.INDICES).counted_by("output_count"), Port("output_count", Role.INDICES), _OVERFLOW),
    {
        "kernel_shape": (),
        **convolution.WINDOW,
        "spatial_shape": (),
        "rule": "spconv",
        "capacity": 0,
        "transposed": 0,
        "batch_size": 0,
    },
    _resolve_sparse_sites,
    version=3,
)


def cell_words(frames: int, grid: Iterable[int]) -> int:
    return frames * math.prod(grid) // 32 + 2


def _cells_shape(a: Arguments, rank: int) -> Shape:
    grid = convolution.required_list(a, "spatial_shape", rank)
    require(1 <= a.batch_size * math.prod(grid) <= MOST_CELLS, "the batch's grids have no cells, or too many")
    return cell_words(a.batch_size, grid), 2


def _resolve_sparse_cells(a: Arguments) -> Resolution:
    rank = len(convolution.required_list(a, "kernel_shape", 2, 3))
    convolution.complete_window(a, rank)
    require(a.capacity >= 0, "'capacity' cannot be negative")
    require(not a.is_sorted or is_pointwise(vars(a)), "sorted sites have no window")
    _check_sites("coordinates", a.coordinates, a.count, rank)
    return [(a.capacity or a.coordinates[0], rank + 1), _cells_shape(a, rank), (1,), (1,)], {}, None


def is_pointwise(window: Mapping[str, Any]) -> bool:
    return {*window["kernel_shape"], *window["strides"]} == {1} and not any(window["pads"])


# The sites of a SparseSites node by spconv's rule that are in the first `batch_size` frames, sorted by cell. For each
# 32 cells, `cells` has their bits and their first row. `is_sorted` states that the input is those sites already.
SPARSE_CELLS = Operator(
    "sparse_cells",
    (_COORDINATES, _COUNT),
    (SPARSE_SITES.outputs[0], Port("cells", Role.INDICES), *SPARSE_SITES.outputs[1:]),
    {
        "kernel_shape": (),
        **convolution.WINDOW,
        "spatial_shape": (),
        "batch_size": 1,
        "capacity": 0,
        "transposed": 0,
        "is_sorted": 0,
    },
    _resolve_sparse_cells,
)


def has_lines(window: Mapping[str, Any]) -> bool:
    """Whether a SparseMap node with cells can give a map of lines."""
    is_line = window["kernel_shape"][-1] == LINE_TAPS and window["dilations"][-1] == 1 and not window["transposed"]
    return is_line and math.prod(window["kernel_shape"]) <= MOST_SORTED_TAPS


def lines_pay(weight: Shape | None) -> bool:
    """A layer of few channels reads more map than features. The main loop is faster on a plain map."""
    return weight is not None and is_static(weight) and weight[0] <= 64 and weight[-1] <= 32


def _map_height(taps: int, lines: int) -> int:
    return taps // LINE_TAPS + 1 if lines else taps


def _resolve_sparse_map(a: Arguments) -> Resolution:
    kernel = convolution.required_list(a, "kernel_shape", 2, 3, 4)
    convolution.complete_window(a, len(kernel))
    _check_sites("inputs", a.inputs, a.input_count, len(kernel))
    _check_sites("outputs", a.outputs, a.output_count, len(kernel))
    if a.cells is not None:
        require_shape("cells", a.cells, _cells_shape(a, len(kernel)))
    require(not a.lines or (a.cells is not None and has_lines(vars(a))), "this node has no map of lines")
    return [(_map_height(math.prod(kernel), a.lines), a.outputs[0])], {}, None


# Tap k of output q reads q * stride - pad + k * dilation. Transposed, q is the input and that is the output.
# With the inputs' `cells` and their grid it needs no hash table. plugins/kernels/sparse/gather.h describes `lines`.
SPARSE_MAP = Operator(
    "sparse_map",
    (
        Port("inputs", Role.INDICES).counted_by("input_count"),
        Port("outputs", Role.INDICES).counted_by("output_count"),
        Port("input_count", Role.INDICES, optional=True),
        Port("output_count", Role.INDICES, optional=True),
        Port("cells", Role.INDICES, optional=True, after="transposed"),
    ),
    (_MAP.counted_by("output_count", axis=1),),
    {"kernel_shape": (), **convolution.WINDOW, "transposed": 0, "spatial_shape": (), "batch_size": 0, "lines": 0},
    _resolve_sparse_map,
    version=2,
)


def _resolve_sparse_order(a: Arguments) -> Resolution:
    require_rank("map", a.map, 2)
    require_shape("count", a.count, (1,))
    taps = fixed("the number of taps", a.map[0])
    require(1 <= taps <= MOST_SORTED_TAPS, f"a map to sort has 1 to {MOST_SORTED_TAPS} taps")
    return [(taps + 2, a.map[1])], {}, None


# A convolution that is given its map's order skips absent taps, and has the same result. plugins/kernels/row_order.h
# says what it holds. Without `sorts_all` rows move only within small chunks, which leaves a tile more taps.
SPARSE_ORDER = Operator(
    "sparse_order",
    (_MAP, _COUNT),
    (Port("order", Role.INDICES).counted_by("count", axis=1),),
    {"sorts_all": 0},
    _resolve_sparse_order,
    version=2,
)


def gathered_rows(a: Arguments, features: Shape, taps: int) -> Dim:
    """Checks what a convolution gathers by, and gives its output's rows."""
    require_shape("count", a.count, (1,))
    require(a.usual_rows >= 0, "'usual_rows' cannot be negative")
    if a.map is None:
        require(taps == 1 and a.order is None and not a.lines, "without a map a layer has one tap, and no order")
        return features[0]
    require(
        not a.lines or (taps % LINE_TAPS == 0 and a.order is None), "a map of lines has three taps a line, and no order"
    )
    require(taps <= MOST_SORTED_TAPS or (a.order is None and not a.lines), "the map has too many taps for masks")
    require_rank("map", a.map, 2)
    require_shape("map", a.map, (_map_height(taps, a.lines), a.map[1]))
    require_shape("order", a.order, (taps + 2, a.map[1]))
    return a.map[1]


def joined_shape(a: Arguments) -> Shape:
    """Of `features`, followed by the channels of `joined`."""
    require_rank("features", a.features, 2)
    require_shape("count", a.count, (1,))
    if a.joined is None:
        return tuple(a.features)
    require_rank("joined", a.joined, 2)
    require_shape("joined", a.joined, (a.features[0], a.joined[1]))
    return a.features[0], a.features[1] + a.joined[1]


def can_join(*widths: Dim) -> bool:
    """Whether a convolution can read tensors of these widths side by side."""
    return all(isinstance(width, int) and width > 0 and width % CHANNEL_ALIGNMENT == 0 for width in widths)


def order_pays(taps: int, rows: float, layers: Iterable[tuple[int, int]]) -> bool:
    """For the layers that share a map, each as its output channels and the bytes of a row of its input.

    With few rows all tiles run at once, and the one with every tap holds up the others.
    """
    wide = sum(columns * row for columns, row in layers if row > 64 or columns > 64)
    return 4 <= taps <= MOST_SORTED_TAPS and rows >= 2**15 and rows * wide >= 2**31 and (taps + 2) * rows < 2**31


def _resolve_sparse_conv(a: Arguments) -> Resolution:
    features = joined_shape(a)
    weight = columns, taps, channels = convolution.fixed_weight(a, 3)
    require_shape("features", features, (features[0], channels))
    require(
        a.joined is None or can_join(a.features[1], a.joined[1]),
        "joined tensors must each have a multiple of 8 channels",
    )
    output = gathered_rows(a, features, taps), columns
    convolution.check_fusion(a, output)
    return [output], {"input_channels": channels}, Packing(weight, (0, 1, 2), weight)


# `weight` is [output channel, tap, input channel]. Without a map, each row reads itself. `usual_rows` only helps
# to choose a kernel.
SPARSE_CONV = Operator(
    "sparse_conv",
    (
        _GATHERED,
        replace(_MAP, optional=True),
        Port("weight", Role.WEIGHTS),
        _COUNT,
        *convolution.FUSED_INPUTS,
        Port("order", Role.INDICES, optional=True, after="alpha"),
        replace(_GATHERED, name="joined", optional=True, after="order"),
    ),
    (_OUTPUT.counted_by("count"),),
    {**convolution.ACTIVATION, "lines": 0, "usual_rows": 0},
    _resolve_sparse_conv,
    version=4,
)


def _resolve_activate_rows(a: Arguments) -> Resolution:
    _check_choice(a, "function", ROW_FUNCTIONS)
    convolution.check_fusion(a, output := joined_shape(a))
    return [output], {}, None


# activation(function(rows) * scale + bias + residual). `parameter` is the norm's epsilon, or ELU's alpha.
ACTIVATE_ROWS = Operator(
    "activate_rows",
    (
        _FEATURES.counted_by("count"),
        Port("joined", Role.FEATURES, optional=True).counted_by("count"),
        _COUNT,
        *convolution.FUSED_INPUTS,
    ),
    (_OUTPUT.counted_by("count"),),
    {"function": "none", "parameter": 0.0, **convolution.ACTIVATION},
    _resolve_activate_rows,
)


def _resolve_sparse_pool(a: Arguments) -> Resolution:
    require_rank("features", a.features, 2)
    require_rank("map", a.map, 2)
    require_shape("count", a.count, (1,))
    _check_choice(a, "reduction", ("max", "mean", "sum"))
    return [(a.map[1], a.features[1])], {}, None


SPARSE_POOL = Operator(
    "sparse_pool",
    (_GATHERED, _MAP, _COUNT),
    (_OUTPUT.counted_by("count"),),
    {"reduction": "max"},
    _resolve_sparse_pool,
    version=2,
)


def _resolve_to_dense(a: Arguments) -> Resolution:
    sizes = convolution.required_list(a, "spatial_shape", 2, 3)
    _check_sites("coordinates", a.coordinates, a.count, len(sizes))
    require_rank("features", a.features, 2)
    require_shape("features", a.features, (a.coordinates[0], a.features[1]))
    require(a.batch_size >= 0, "'batch_size' cannot be negative")
    dense = (a.batch_size, a.features[1], *sizes)
    if not a.permutation:
        return [dense], {}, None
    require(
        len(sizes) == 3 and can_flatten(a.permutation),
        "'permutation' must order the five axes of a volume, with the batch first and the channels second or third",
    )
    batch, outer, inner, *plane = (dense[axis] for axis in a.permutation)
    return [(batch, outer * inner, *plane)], {}, None


def can_flatten(permutation: tuple[int, ...]) -> bool:
    return sorted(permutation) == [*range(5)] and permutation[0] == 0 and 1 in permutation[1:3]


# With a `permutation` the volume is transposed so, and its axes 1 and 2 become one: the channels of a bird's-eye map.
TO_DENSE = Operator(
    "to_dense",
    (_FEATURES.counted_by("count"), _COORDINATES, _COUNT),
    convolution.OUTPUT,
    {"batch_size": 1, "spatial_shape": (), "permutation": ()},
    _resolve_to_dense,
    version=2,
)


def _resolve_select_rows(a: Arguments) -> Resolution:
    require_rank("mask", a.mask, 1)
    require_shape("count", a.count, (1,))
    return [a.mask, (1,)], {}, None


# The numbers of the real rows whose mask is not zero, and then zeros.
SELECT_ROWS = Operator(
    "select_rows",
    (Port("mask", Role.INDICES).counted_by("count"), _COUNT),
    (Port("rows", Role.INDICES).counted_by("output_count"), Port("output_count", Role.INDICES)),
    {},
    _resolve_select_rows,
)


def _resolve_unique_rows(a: Arguments) -> Resolution:
    require_rank("keys", a.keys, 2)
    require(1 <= fixed("the number of columns", a.keys[1]) <= 64, "keys must have from 1 to 64 columns")
    require_shape("count", a.count, (1,))
    return [a.keys[:1], a.keys[:1], a.keys[:1], (1,)], {}, None


# The groups of equal rows in their sorted order: the first row of each, the group of each row, and the size of each
# group. Zeros follow the real entries.
UNIQUE_ROWS = Operator(
    "unique_rows",
    (Port("keys", Role.INDICES).counted_by("count"), _COUNT),
    (
        Port("firsts", Role.INDICES).counted_by("output_count"),
        Port("inverse", Role.INDICES).counted_by("count"),
        Port("sizes", Role.INDICES).counted_by("output_count"),
        Port("output_count", Role.INDICES),
    ),
    {},
    _resolve_unique_rows,
)


def _resolve_scatter_rows(a: Arguments) -> Resolution:
    _check_choice(a, "reduction", ("sum", "mean", "max", "min", "last"))
    require_rank("base", a.base, 2)
    require_rank("index", a.index, 1)
    require_shape("features", a.features, (a.index[0], a.base[1]))
    require_shape("count", a.count, (1,))
    require_shape("base_count", a.base_count, (1,))
    return [a.base], {}, None


# Reduces the rows that `index` sends to each row of `base`, and with `include_base` that row too. A row that gets none
# stays as it is. An index out of range is skipped.
SCATTER_ROWS = Operator(
    "scatter_rows",
    (
        Port("base", Role.FEATURES).counted_by("base_count"),
        _FEATURES.counted_by("count"),
        Port("index", Role.INDICES).counted_by("count"),
        _COUNT,
        Port("base_count", Role.INDICES, optional=True),
    ),
    (_OUTPUT.counted_by("base_count"),),
    {"reduction": "sum", "include_base": 0},
    _resolve_scatter_rows,
)
