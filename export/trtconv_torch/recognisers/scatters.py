"""Reductions of rows by their groups: torch_scatter's compiled operators, and mmcv's DynamicScatter."""

import functools
from typing import Any

import torch
from torch import Tensor

from trtconv_torch import markers
from trtconv_torch.library import dispatch
from trtconv_torch.recognisers.tables import compiled, function
from trtconv_torch.sparse_tensor import counted

_OF_PYTORCH = {"max": "amax", "min": "amin", "mul": "prod"}


def _spread(index: Tensor, source: Tensor, axis: int) -> Tensor:
    """As torch_scatter broadcasts an index."""
    before = [1] * axis if index.dim() == 1 else []
    return index.view(*before, *index.shape, *[1] * (source.dim() - len(before) - index.dim())).expand_as(source)


def _reduced(source: Tensor, index: Tensor, axis: int, groups: Any, reduction: str, fill: float = 0) -> Tensor:
    """A group without elements gets `fill`. An element whose index is out of range is left out."""
    if index.dim() == 1 and source.is_floating_point() and reduction != "mul":
        rows = source.movedim(axis, 0)
        flat = rows[:, None] if rows.dim() == 1 else rows.flatten(1)
        base = flat.new_full((groups, flat.shape[1]), fill)
        found = dispatch("scatter_rows", base, flat, index.int(), None, None, reduction)
        return found.view(groups, *rows.shape[1:]).movedim(0, axis)
    base = source.new_full((*source.shape[:axis], groups + 1, *source.shape[axis + 1 :]), fill)
    places = _spread(_in_range(index, groups), source, axis)
    found = base.scatter_reduce(axis, places, source, _OF_PYTORCH.get(reduction, reduction), include_self=False)
    return found.narrow(axis, 0, groups)


def _in_range(index: Tensor, groups: Any) -> Tensor:
    """The others go to one more group."""
    return torch.where((index >= 0) & (index < groups), index, groups).long()


def _with_one_more(values: Tensor, axis: int) -> Tensor:
    return torch.cat([values, values.new_zeros(*values.shape[:axis], 1, *values.shape[axis + 1 :])], axis)


def _extremes(
    source: Tensor, index: Tensor, axis: int, groups: Any, reduction: str, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With the first element that has each, which gets all its gradient. Without one, 0 and the number of elements."""
    ends = (
        (-torch.inf, torch.inf)
        if source.is_floating_point()
        else (torch.iinfo(source.dtype).min, torch.iinfo(source.dtype).max)
    )
    worst, beats, count = ends[reduction == "min"], torch.gt if reduction == "max" else torch.lt, source.shape[axis]
    plain = torch.where(beats(source, worst), source.detach(), worst)  # NaN beats nothing.
    best = _reduced(plain, index, axis, groups, reduction, worst)
    exists = beats(best, worst if start is None else start)
    is_best = plain == _with_one_more(best, axis).gather(axis, _spread(_in_range(index, groups), source, axis))
    numbers = torch.where(is_best, _spread(torch.arange(count, device=source.device), source, axis), count)
    first = torch.where(exists, _reduced(numbers, index, axis, groups, "min"), count)
    if source.requires_grad and torch.is_grad_enabled():
        best = _with_one_more(source, axis).gather(axis, first)
    return torch.where(exists, best, 0 if start is None else start), first


def scatter(reduction: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: Any) -> Any:
    axis = dim % src.dim()
    groups = out.shape[axis] if out is not None else markers.groups_of(index) if dim_size is None else dim_size
    if reduction in ("max", "min"):
        values, first = _extremes(src, index, axis, groups, reduction, None if out is None else out.clone())
        return values if out is None else out.copy_(values), first
    values = _reduced(src, index, axis, groups, reduction, fill=int(reduction == "mul"))
    return values if out is None else out.mul_(values) if reduction == "mul" else out.add_(values)


def _by_sorted_index(reduction: str, src: Tensor, index: Tensor, out: Tensor | None, dim_size: Any) -> Any:
    return scatter(reduction, src, index, index.dim() - 1, out, dim_size)


def _by_ranges(reduction: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> Any:
    """A row's range is the last one that starts at it or before it."""
    with markers.in_fp32():
        ones = torch.ones_like(indptr, dtype=torch.float32)
        starts = _reduced(ones, indptr, 0, src.shape[0], "sum").long()
    return scatter(reduction, src, starts.cumsum(0) - 1, 0, None, indptr.shape[0] - 1)


def _are_plain_ranges(src: Tensor, indptr: Tensor, out: Tensor | None) -> bool:
    return indptr.dim() == 1 and out is None


for _kind in ("max", "min", "mul"):
    compiled(f"torch_scatter.scatter_{_kind}")(functools.partial(scatter, _kind))
for _kind in ("max", "min", "sum", "mean"):
    compiled(f"torch_scatter.segment_{_kind}_csr", applies=_are_plain_ranges)(functools.partial(_by_ranges, _kind))
    compiled(f"torch_scatter.segment_{_kind}_coo", applies=lambda src, index, out, dim_size: out is None)(
        functools.partial(_by_sorted_index, _kind)
    )


@function(",coors,reduce_type,return_map?", "_DynamicScatter")
def _dynamic_scatter(features: Tensor, sites: Tensor, reduction: str, with_map: bool | None) -> tuple[Tensor, ...]:
    """Points with a negative coordinate are left out, and the voxels are sorted."""
    is_inside = (sites >= 0).all(1)
    features, inside = features[is_inside], sites[is_inside]
    firsts, index, _, count = dispatch("unique_rows", inside.int(), None)
    firsts = counted(firsts, count)[0]
    values = scatter(reduction, features, index, 0, None, firsts.shape[0])
    results = values[0] if reduction == "max" else values, inside.index_select(0, firsts)
    return (*results, torch.full_like(sites[:, 0], -1).masked_scatter(is_inside, index)) if with_map else results
