"""The layers that bring several cameras into one view: those of BEVFormer, Sparse4D, BEVFusion and BEVDet."""

import inspect
from typing import Any

import torch
from torch import Tensor

from trtconv_torch import ops
from trtconv_torch.ops.cameras import cells_of_intervals, numbered_cells, sum_into_grid
from trtconv_torch.recognisers import versions
from trtconv_torch.recognisers.tables import compiled, function, method, named


def _treats_queries_alone(module: Any, *_: Any, residual: Any = None, **__: Any) -> bool:
    inner = inspect.unwrap(type(module.deformable_attention).forward).__code__
    return (
        not module.training
        and residual is None
        and module.deformable_attention.batch_first
        and versions.is_known(inner)
    )


@method("SpatialCrossAttention.forward", "deformable_attention", applies=_treats_queries_alone, accelerates=False)
def spatial_cross_attention(
    module: Any,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    residual: None = None,
    query_pos: Tensor | None = None,
    *,
    spatial_shapes: Tensor,
    reference_points_cam: Tensor,
    bev_mask: Tensor,
    level_start_index: Tensor,
    **_: Any,
) -> Tensor:
    """The original lists the queries that each camera sees, and computes their offsets and weights once for each.

    As there, the first sample of a batch decides which queries count for a camera.
    """
    inner, placed = module.deformable_attention, query if query_pos is None else query + query_pos
    value = next(each for each in (value, key, query) if each is not None)  # [camera, token, batch, channel]
    tokens = inner.value_proj(value.permute(2, 0, 1, 3).flatten(1, 2)).unflatten(2, (inner.num_heads, -1))
    firsts = torch.arange(module.num_cams, device=level_start_index.device)[:, None] * value.shape[1]
    points = inner.num_heads, inner.num_levels, inner.num_points
    weights = inner.attention_weights(placed).unflatten(2, (inner.num_heads, 1, -1)).softmax(4)
    seen = bev_mask.sum(-1).permute(1, 2, 0) > 0  # [batch, query, camera]
    total = ops.camera_attention(
        tokens,
        spatial_shapes.expand(module.num_cams, -1, -1),
        firsts + level_start_index,
        reference_points_cam.permute(1, 2, 3, 0, 4),
        weights.unflatten(4, points[1:]),
        inner.sampling_offsets(placed).unflatten(2, (*points, 2)),
        seen[:1].expand_as(seen),
    )
    output: Tensor = module.output_proj(total / seen.sum(2, keepdim=True).clamp(min=1)) + query
    return output


@function("feat,shape,start,loc,weight", "DeformableAggregationFunction", accelerates=False)
def deformable_aggregation(features: Tensor, shapes: Tensor, starts: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """`points` is [batch, anchor, point, camera, 2], and `weights` [batch, anchor, point, camera, level, group]."""
    value = features.unflatten(2, (weights.shape[5], -1))
    return ops.camera_attention(value, shapes, starts, points, weights.transpose(2, 5))


def _numbers(sizes: tuple[Any, ...]) -> list[Any]:
    return [size.item() if isinstance(size, Tensor) else size for size in sizes]


@named("bev_pool", accelerates=False)
def _bev_pool(feats: Tensor, coords: Tensor, *sizes: Any) -> Tensor:
    """BEVFusion's, whose sort and intervals serve only its kernel."""
    return ops.bev_pool(feats, coords, *_numbers(sizes))


def _has_whole_cells(module: Any, *_: Any, **__: Any) -> bool:
    return all(size == int(size) for size in module.grid_size.tolist())


@method("LSSViewTransformer.voxel_pooling_v2", "collapse_z", applies=_has_whole_cells, accelerates=False)
def lift_and_splat(module: Any, coor: Tensor, depth: Tensor, feat: Tensor) -> Tensor:
    """BEVDet's own selects and sorts the points for its kernel, and takes another branch if there are none."""
    places = ((coor - module.grid_lower_bound.to(coor)) / module.grid_interval.to(coor)).long().flatten(1, 4)
    frames = torch.arange(places.shape[0], device=places.device)[:, None].expand_as(places[..., 0])
    cells = torch.stack([places[..., 1], places[..., 0], places[..., 2], frames], 2).flatten(0, 1)
    rows = (depth[..., None] * feat.movedim(2, 4)[:, :, None]).flatten(0, 4)
    sums = ops.bev_pool(rows, cells, depth.shape[0], *map(int, module.grid_size.tolist()[::-1]))
    return sums.transpose(1, 2).flatten(1, 2) if module.collapse_z else sums


@compiled("bev_pool_forward", accelerates=False)
def _bev_pool_forward(
    x: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, b: Any, d: Any, h: Any, w: Any
) -> Tensor:
    grid = _numbers((b, d, h, w))
    return sum_into_grid(x, cells_of_intervals(numbered_cells(cells, *grid), starts, lengths), grid)


@compiled("bev_pool_v2_forward", accelerates=False)
def _bev_pool_v2_forward(
    depth: Tensor,
    features: Tensor,
    output: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    lengths: Tensor,
    starts: Tensor,
) -> Tensor:
    """BEVDet's. Its callers give an output of zeros."""
    sums = ops.bev_pool_v2(depth, features, ranks_depth, ranks_feat, ranks_bev, output.shape, starts, lengths)
    return sums.movedim(1, -1)
