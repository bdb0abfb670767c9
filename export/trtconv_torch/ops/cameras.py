"""From cameras to the bird's-eye view."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trtconv.errors import located
from trtconv.operators.shapes import require, require_rank, require_shape
from trtconv_torch.library import dispatch
from trtconv_torch.ops.arguments import as_indices


def numbered_cells(cells: Tensor, frames: int, depth: int, height: int, width: int) -> Tensor:
    """From rows of x, y, z and the frame, to places in [frame, z, x, y]. A cell outside the grid gets -1."""
    index, is_inside = torch.zeros_like(cells[:, 0]), (cells >= 0).all(1)
    for column, size in ((3, frames), (2, depth), (0, height), (1, width)):
        index, is_inside = index * size + cells[:, column], is_inside & (cells[:, column] < size)
    return as_indices("cells", torch.where(is_inside, index, -1))


def cells_of_intervals(cells: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """Each point gets the cell of its interval's first point, or -1 if it is in none. Intervals must not overlap."""
    count, starts = cells.shape[0], starts.long()
    ends = torch.cat([starts, starts + lengths]).clamp(0, count)
    steps = torch.cat([cells + 1, cells.new_zeros(1)]).index_select(0, starts.clamp(0, count))
    return cells.new_zeros(count + 1).scatter_add(0, ends, torch.cat([steps, -steps])).cumsum(0)[:-1].int() - 1


def sum_into_grid(features: Tensor, cells: Tensor, grid: Sequence[int]) -> Tensor:
    """[*grid, channels]"""
    base = features.new_zeros(math.prod(grid), features.shape[1])
    sums: Tensor = dispatch("scatter_rows", base, features, cells)
    return sums.view(*grid, features.shape[1])


def bev_pool(features: Tensor, cells: Tensor, batch_size: int, depth: int, height: int, width: int) -> Tensor:
    """BEVFusion's: the sum of each cell's rows, as [batch, channels, depth, height, width].

    A row of `cells` is x, y, z and the frame, where x counts the height. A cell outside the grid is left out. If
    `features` is a product of depths and pixels, an engine never stores it.
    """
    with located("bev_pool"):
        require_rank("features", tuple(features.shape), 2)
        require_shape("cells", tuple(cells.shape), (features.shape[0], 4))
        index = numbered_cells(cells, *(grid := (batch_size, depth, height, width)))
    return sum_into_grid(features, index, grid).permute(0, 4, 1, 2, 3).contiguous()


def bev_pool_v2(
    depth: Tensor,
    features: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    bev_feat_shape: Sequence[int],
    interval_starts: Tensor | None = None,
    interval_lengths: Tensor | None = None,
) -> Tensor:
    """BEVDet's: point i adds `depth.flat[ranks_depth[i]] * features[ranks_feat[i]]` to the cell `ranks_bev[i]`.

    Args:
        features: Pixels, with the channels on the last axis.
        bev_feat_shape: [batch, *grid, channels]. The result is [batch, channels, *grid].
        interval_starts: With these and their lengths, only the points in an interval count, for its first point's cell.
            Without them, the points may come in any order.
    """
    with located("bev_pool_v2"):
        named = {"ranks_depth": ranks_depth, "ranks_feat": ranks_feat, "ranks_bev": ranks_bev}
        bins, pixels, cells = (as_indices(*each) for each in named.items())
        require_rank("ranks_bev", tuple(cells.shape), 1)
        require_shape("features", tuple(features.shape), (*features.shape[:-1], bev_feat_shape[-1]))
        require((interval_starts is None) == (interval_lengths is None), "intervals need both starts and lengths")
        if interval_starts is not None and interval_lengths is not None:
            require_shape("interval_lengths", tuple(interval_lengths.shape), (interval_starts.numel(),))
            cells = cells_of_intervals(cells, interval_starts, interval_lengths)
    count = math.prod(bev_feat_shape[:-1])
    rows = {"like": cells.new_zeros(count)} if isinstance(count, torch.SymInt) else {"out_rows": int(count)}
    sums: Tensor = dispatch("bev_pool", depth.flatten(), features.flatten(0, -2), bins, pixels, cells, **rows)
    return sums.view(*bev_feat_shape).movedim(-1, 1).contiguous()


def camera_attention(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    reference_points: Tensor,
    attention_weights: Tensor,
    sampling_offsets: Tensor | None = None,
    visible: Tensor | None = None,
) -> Tensor:
    """Deformable attention in the levels of several cameras, summed over them, as [batch, queries, heads * channels].

    Args:
        value: [batch, the tokens of all cameras, heads, channels].
        spatial_shapes: [cameras, levels, 2], as (height, width).
        level_start_index: [cameras, levels].
        reference_points: [batch, queries, anchors, cameras, 2], as (x, y) from 0 to 1. Point p takes anchor p mod their
            number.
        attention_weights: [batch, queries, heads, cameras or 1, levels, points].
        sampling_offsets: [batch, queries, heads, levels, points, 2], in pixels.
        visible: [batch, queries, cameras], not zero where a camera counts for a query. Without it, a camera counts for
            the points whose anchors lie strictly inside its image.
    """
    with located("camera_attention"):
        levels = as_indices("spatial_shapes", spatial_shapes), as_indices("level_start_index", level_start_index)
    seen = None if visible is None else (visible != 0).int()
    levels_here = (each.to(value.device) for each in levels)
    return dispatch(
        "camera_attention", value, *levels_here, reference_points, attention_weights, sampling_offsets, seen
    )
