"""The two ways from cameras to the bird's-eye view: pooling their lifted pixels, and attending to their images."""

from trtconv.operators import convolution
from trtconv.operators.attention import MOST_LEVELS
from trtconv.operators.shapes import fixed, require, require_rank, require_shape
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role


def _resolve_bev_pool(a: Arguments) -> Resolution:
    require_rank("depth", a.depth, 1)
    require_rank("features", a.features, 2)
    require_rank("cells", a.cells, 1)
    require_shape("depth_index", a.depth_index, a.cells)
    require_shape("feature_index", a.feature_index, a.cells)
    require_shape("count", a.count, (1,))
    require(0 <= a.out_rows < 2**28, f"'out_rows' is {a.out_rows}, but must be from 0 to 2^28 - 1")
    if a.like is not None:
        require_rank("like", a.like, 1)
    return [(a.out_rows if a.like is None else a.like[0], a.features[1])], {}, None


# Point i adds depth[depth_index[i]] * features[feature_index[i]] to row cells[i], unless one of the three is out of
# range. The output has `out_rows` rows, or those of `like`. `is_sorted` promises that `cells` ascends.
BEV_POOL = Operator(
    "bev_pool",
    (
        Port("depth", Role.FEATURES, channels_first=False),
        Port("features", Role.FEATURES),
        *(Port(name, Role.INDICES).counted_by("count") for name in ("depth_index", "feature_index", "cells")),
        Port("count", Role.INDICES, optional=True),
        Port("like", Role.INDICES, optional=True),
    ),
    convolution.OUTPUT,
    {"out_rows": 0, "is_sorted": 0},
    _resolve_bev_pool,
)


def _resolve_camera_attention(a: Arguments) -> Resolution:
    for name, rank in (("value", 4), ("reference", 5), ("weights", 6)):
        require_rank(name, getattr(a, name), rank)
    batch, queries = a.value[0], a.reference[1]
    heads, channels = (fixed("the heads and their channels", size) for size in a.value[2:])
    anchors, cameras = (fixed("the anchors and the cameras", size) for size in a.reference[2:4])
    weighted, levels, points = (fixed("the last three axes of weights", size) for size in a.weights[3:])
    require(
        anchors > 0 and points > 0 and 0 < cameras * levels <= MOST_LEVELS,
        f"there must be an anchor, a point, and 1 to {MOST_LEVELS} levels of all cameras",
    )
    require_shape("spatial_shapes", a.spatial_shapes, (cameras, levels, 2))
    require_shape("level_start_index", a.level_start_index, (cameras, levels))
    require_shape("reference", a.reference, (batch, queries, anchors, cameras, 2))
    require_shape("weights", a.weights, (batch, queries, heads, 1 if weighted == 1 else cameras, levels, points))
    require_shape("offset", a.offset, (batch, queries, heads, levels, points, 2))
    require_shape("visible", a.visible, (batch, queries, cameras))
    return [(batch, queries, heads * channels)], {}, None


# Deformable attention in each camera's levels, summed over the cameras. Point p lies at its camera's anchor p mod A,
# plus an `offset` in pixels. A camera counts for the queries that are `visible`, or without that input for the points
# whose anchors lie strictly inside its image.
CAMERA_ATTENTION = Operator(
    "camera_attention",
    (
        Port("value", Role.FEATURES, channels_first=False),
        Port("spatial_shapes", Role.INDICES),
        Port("level_start_index", Role.INDICES),
        Port("reference", Role.FLOATS),
        Port("weights", Role.POSITIONS, channels_first=False),
        Port("offset", Role.POSITIONS, optional=True, channels_first=False),
        Port("visible", Role.INDICES, optional=True),
    ),
    (Port("output", Role.FEATURES, channels_first=False),),
    {},
    _resolve_camera_attention,
)
