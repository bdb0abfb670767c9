"""Sorting rows, and attention on patches of them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from trtconv.operators.spec import Arguments


def float_keys(a: Arguments) -> Tensor:
    bits = a.input.float().abs().view(torch.int32)
    return torch.where(a.input.isnan(), 2**31 - 1, torch.where(a.input < 0, -bits, bits))


def sort_rows(a: Arguments) -> Tensor:
    (lists, rows, _), half = a.keys.shape, 2 ** (a.leading_bits - 1)
    order = torch.arange(rows, device=a.keys.device).expand(lists, rows)
    real = rows if a.count is None else max(int(a.count), 0)
    first, *others = a.keys[:, :real].unbind(2)
    front = order[:, :real]
    for digit in reversed([first.clamp(-half, half - 1), *others]):
        front = front.gather(1, digit.gather(1, front).argsort(dim=1, descending=bool(a.descending), stable=True))
    return torch.cat([front, order[:, real:]], 1).int()


def _patches(frames: Tensor, is_real: Tensor, a: Arguments) -> tuple[Tensor, Tensor]:
    """For each place in the order, where the keys of its query begin and end. The padding is one more cloud."""
    rows, places = frames.shape[0], torch.arange(frames.shape[0], device=frames.device)
    clouds = ((frames != frames.roll(1)) | (is_real != is_real.roll(1)) | (places == 0)).cumsum(0)
    first, last = torch.searchsorted(clouds, clouds), torch.searchsorted(clouds, clouds, right=True)
    length = (last - first).clamp(max=a.patch_size)
    if a.equal_patches:
        length = length.minimum(torch.where(is_real, length, rows).amin())
    end = last.minimum(places - (places - first) % length + length)
    return end - length, end


def patch_attention(a: Arguments) -> Tensor:
    """Each block of queries has its keys in itself and in the blocks on either side."""
    capacity, width = a.qkv.shape[0], a.qkv.shape[1] // (3 * a.heads)
    # Most rows are padding, and are left out. The gradient is traced, so there no shape may depend on the count.
    rows = capacity if torch.is_grad_enabled() or a.count is None else min(max(int(a.count), 0), capacity)
    if rows == 0:
        return a.qkv[:, : a.heads * width].where(a.qkv.new_zeros((), dtype=torch.bool), 0)
    places, size = torch.arange(rows, device=a.qkv.device), min(a.patch_size, rows)
    is_real = places < (rows if a.count is None else a.count)
    order = torch.where(is_real, a.order[:rows].clamp(min=0).minimum(is_real.sum() - 1), places)
    first, end = _patches(a.frames[order] * is_real, is_real, a)
    starts = torch.arange(0, rows, size, device=places.device)[:, None]
    queries, keys = (starts + places[:size]).clamp(max=rows - 1), starts + torch.arange(-size, 2 * size).to(places)
    seen = (first[queries][..., None] <= keys[:, None]) & (keys[:, None] < end[queries][..., None])
    keys = keys.clamp(0, rows - 1)
    q, k, v = torch.where(is_real[:, None], a.qkv[order], 0).unflatten(1, (3, a.heads, width)).unbind(1)
    scores = torch.einsum("bqhc,bkhc->bqkh", q[queries] * a.scale, k[keys])
    if a.table is not None:
        cells, reach = a.cells[order], a.table.shape[0] // 6
        apart = (cells[queries][:, :, None] - cells[keys][:, None]).clamp(-reach, reach) + reach
        scores = scores + sum(part[apart[..., axis]] for axis, part in enumerate(a.table.chunk(3)))
    weights = scores.masked_fill(~seen[..., None], -math.inf).softmax(2)
    # A value that is not finite must spoil only the queries that see it.
    is_spoilt = torch.einsum("bqk,bkhc->bqhc", seen.to(v.dtype), (~v.isfinite()).to(v.dtype)[keys]) > 0
    found = torch.einsum("bqkh,bkhc->bqhc", weights, v.where(v.isfinite(), 0)[keys]).masked_fill(is_spoilt, math.nan)
    found = found.flatten(0, 1)[:rows].flatten(1)
    return functional.pad(torch.zeros_like(found).index_add(0, order, found), (0, 0, 0, capacity - rows))
