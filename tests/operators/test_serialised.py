"""Sorts, and attention on patches of sorted rows."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.operators.test_rows import every_count, number, poisoned, run
from tests.support.kernels import DTYPES, check, every_arithmetic


@every_count
@pytest.mark.parametrize(("lists", "bits", "descending"), [(1, 32, 0), (3, 32, 1), (5, 3, 0), (2, 31, 1)])
def test_sort_rows_is_numpys_stable_sort(capacity, count, lists, bits, descending, device):
    ends = torch.tensor([-(2**31), -1, 0, 1, 2**31 - 1], dtype=torch.int32)
    keys = ends[torch.randint(5, (lists, capacity, 3))]
    order = run(torch.ops.trtconv.sort_rows, device, keys, number(count), descending=descending, leading_bits=bits)
    keys[..., 0].clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    for got, own in zip(order, keys[:, :count].long() * (1 - 2 * descending), strict=True):
        assert got.tolist() == [*np.lexsort(own.numpy().T[::-1]), *range(count, capacity)]


def test_float_keys_sort_as_the_floats_do(device):
    rising = torch.tensor([-math.inf, -3e38, -1.0, -1e-45, 0.0, 1e-45, 1e-38, 1.0, 1.0000001, math.inf, math.nan])
    keys = run(torch.ops.trtconv.float_keys, device, torch.cat([rising, torch.tensor([-0.0, -math.nan])]))
    assert (keys[1:11] > keys[:10]).all()
    assert keys[11:].tolist() == keys[[4, 10]].tolist()


def attend_patch_by_patch(qkv, order, sizes, heads, patch_size, scale, cells=None, table=None):
    result = qkv.new_zeros(len(order), qkv.shape[1] // 3)
    for rows in order.long().split(sizes):
        for start in range(0, len(rows), patch_size):
            queries, keys, bias = rows[start : start + patch_size], rows[: start + patch_size][-patch_size:], None
            if table is not None:
                reach = len(table) // 6
                apart = (cells[queries, None] - cells[keys]).clamp(-reach, reach) + reach
                bias = table[apart + torch.arange(3) * (2 * reach + 1)].sum(2).permute(2, 0, 1).double()
            q, k, v = qkv.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
            found = functional.scaled_dot_product_attention(q[:, queries], k[:, keys], v[:, keys], bias, scale=scale)
            result[queries] = found.transpose(0, 1).flatten(1)
    return result


@every_arithmetic
@pytest.mark.parametrize(
    ("sizes", "patch_size", "equal", "width", "reach"),
    [
        ([1], 1024, 1, 16, 0),
        ([700], 300, 1, 16, 0),
        ([130, 3, 260, 1], 128, 0, 32, 0),
        ([150, 37, 90], 64, 1, 16, 0),
        ([90, 140], 48, 0, 5, 2),
        ([75], 50, 1, 40, 0),
    ],
)
def test_attention_is_that_of_each_patch(sizes, patch_size, equal, width, reach, arithmetic):
    rows, heads, dtype = sum(sizes), 3, DTYPES[arithmetic]
    qkv, order = poisoned(torch.randn(rows + 9, 3 * heads * width), rows).to(dtype), torch.randperm(rows).int()
    frames = torch.zeros(rows + 9, dtype=torch.int32)
    frames[order.long()] = torch.arange(len(sizes), dtype=torch.int32).repeat_interleave(torch.tensor(sizes))
    table = torch.randn(6 * reach + 3, heads).to(torch.promote_types(dtype, torch.float32))
    relative = {"cells": torch.randint(9, (rows + 9, 3), dtype=torch.int32), "table": table} if reach else {}
    size = min(patch_size, *sizes) if equal else patch_size
    want = attend_patch_by_patch(qkv.double(), order, sizes, heads, size, 0.375, **relative)
    arguments = {"qkv": qkv, "order": functional.pad(order, (0, 9), value=-7), "frames": frames, "count": number(rows)}
    settings = {"heads": heads, "patch_size": patch_size, "scale": 0.375, "equal_patches": equal}
    check(lambda **x: torch.ops.trtconv.patch_attention(**x, **settings)[:rows], arguments | relative, want, arithmetic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nan_in_one_cloud_does_not_reach_another(dtype, device):
    qkv, rows = torch.randn(40, 48).to(dtype), torch.arange(40, dtype=torch.int32)
    qkv[19] = math.nan
    found = run(torch.ops.trtconv.patch_attention, device, qkv, rows, rows // 20, patch_size=64)
    assert found[:20].isnan().all()
    assert found[20:].isfinite().all()
