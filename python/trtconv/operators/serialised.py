"""Sorting rows, and attention among those that the sort brings together."""

from trtconv.operators.shapes import fixed, require, require_rank, require_shape
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role

_COUNT = Port("count", Role.INDICES, optional=True)
_WIDEST_HEAD = 256

# Integers that sort as the floats do in FP32. The two zeros are equal, and NaN is the largest.
FLOAT_KEYS = Operator(
    "float_keys",
    (Port("input", Role.FLOATS),),
    (Port("keys", Role.INDICES),),
    {},
    lambda a: ([a.input], {}, None),
)


def _resolve_sort_rows(a: Arguments) -> Resolution:
    require_rank("keys", a.keys, 3)
    require(1 <= fixed("the number of digits", a.keys[2]) <= 64, "keys must have from 1 to 64 digits")
    require(1 <= a.leading_bits <= 32, "'leading_bits' must be from 1 to 32")
    require_shape("count", a.count, (1,))
    return [a.keys[:2]], {}, None


# `keys` is [lists, rows, digits]. For each list it gives the places of the real rows in their sorted order, with equal
# ones as they came, and then those of the padding. The first digit is clamped to `leading_bits` bits with its sign.
SORT_ROWS = Operator(
    "sort_rows",
    (Port("keys", Role.INDICES).counted_by("count", axis=1), _COUNT),
    (Port("order", Role.INDICES).counted_by("count", axis=1),),
    {"descending": 0, "leading_bits": 32},
    _resolve_sort_rows,
)


def _resolve_patch_attention(a: Arguments) -> Resolution:
    require_rank("qkv", a.qkv, 2)
    require(min(a.heads, a.patch_size) >= 1, "'heads' and 'patch_size' must be positive")
    rows, width = a.qkv[0], fixed("the number of channels", a.qkv[1]) // (3 * a.heads)
    require_shape("qkv", a.qkv, (rows, 3 * a.heads * width))
    require(1 <= width <= _WIDEST_HEAD, f"a head must have from 1 to {_WIDEST_HEAD} channels")
    for name, shape in {"order": (rows,), "frames": (rows,), "count": (1,), "cells": (rows, 3)}.items():
        require_shape(name, getattr(a, name), shape)
    require((a.cells is None) == (a.table is None), "cells and table go together")
    if a.table is not None:
        require_rank("table", a.table, 2)
        require_shape("table", a.table, (fixed("the table's length", a.table[0]) // 6 * 6 + 3, a.heads))
    return [(rows, a.heads * width)], {}, None


# `order` is a permutation of the real rows, and a cloud is a run of it with one frame. Each cloud is cut into patches,
# and the last one's keys reach back to make a whole patch. With `equal_patches` none is longer than the smallest cloud.
# `table` has for each axis the scores of the distances between `cells` from -r to r, to which those are clamped.
PATCH_ATTENTION = Operator(
    "patch_attention",
    (
        Port("qkv", Role.FEATURES, channels_first=False).counted_by("count"),
        Port("order", Role.INDICES).counted_by("count"),
        Port("frames", Role.INDICES).counted_by("count"),
        _COUNT,
        Port("cells", Role.INDICES, optional=True).counted_by("count"),
        Port("table", Role.FLOATS, optional=True),
    ),
    (Port("output", Role.FEATURES, channels_first=False).counted_by("count"),),
    {"heads": 1, "patch_size": 1, "scale": 1.0, "equal_patches": 0},
    _resolve_patch_attention,
)
