"""One stage of a point transformer: it serialises, convolves, attends, pools and unpools.

It means what Point Transformer V3 means, has its names, and reads depths and sizes in Python as that does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import indoor
from samples.demo import Sample
from trtconv_torch import SparseTensor
from trtconv_torch.nn import SubMConv3d
from trtconv_torch.recognisers import versions

ORDERS = ("z", "hilbert", "z-trans", "hilbert-trans")


def code_of(cells: Tensor, depth: int, order: str) -> Tensor:
    axes = [cells[:, axis].long() for axis in ((1, 0, 2) if "trans" in order else (0, 1, 2))]
    for bit in range(depth - 1, 0, -1) if "hilbert" in order else ():
        for axis in range(3):
            is_set, lower = (axes[axis] >> bit & 1).bool(), 2**bit - 1
            exchanged = torch.where(is_set, 0, (axes[0] ^ axes[axis]) & lower)
            axes[axis] = axes[axis] ^ exchanged
            axes[0] = axes[0] ^ torch.where(is_set, lower, exchanged)
    places = torch.arange(depth, device=cells.device)
    code = torch.stack([((x[:, None] >> places & 1) << 3 * places + 2 - i).sum(1) for i, x in enumerate(axes)]).sum(0)
    for shift in (1, 2, 4, 8, 16, 32) if "hilbert" in order else ():
        code = code ^ code >> shift
    return code


class Point(dict[str, Any]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "batch" not in self:
            self["batch"] = torch.repeat_interleave(self["offset"].diff(prepend=self["offset"].new_zeros(1))).long()

    def serialization(self, order: Sequence[str]) -> None:
        depth = self["serialized_depth"] = int(self["grid_coord"].max()).bit_length()
        codes = [self["batch"] << 3 * depth | code_of(self["grid_coord"], depth, each) for each in order]
        self["serialized_code"] = torch.stack(codes)
        self["serialized_order"] = self["serialized_code"].argsort(stable=True)

    def sparsify(self) -> None:
        sites = torch.cat([self["batch"][:, None].int(), self["grid_coord"].int()], 1)
        *grid, frames = (torch.cat([self["grid_coord"].amax(0), self["batch"][-1:]]) + 1).tolist()
        self["sparse_conv_feat"] = SparseTensor(self["feat"], sites, grid, frames)


class SerializedAttention(nn.Module):
    enable_flash = enable_rpe = False

    def __init__(self, channels: int, patch_size: int, order_index: int) -> None:
        super().__init__()
        self.num_heads, self.scale, self.patch_size_max, self.order_index = (
            channels // 16,
            0.25,
            patch_size,
            order_index,
        )
        self.qkv, self.proj = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.softmax, self.attn_drop, self.proj_drop = nn.Softmax(-1), nn.Dropout(0), nn.Dropout(0)

    def forward(self, point: Point) -> Point:
        sizes, qkv = point["batch"].bincount().tolist(), self.qkv(point["feat"])
        size, result = min(*sizes, self.patch_size_max), qkv.new_empty(point["feat"].shape)
        for rows in point["serialized_order"][self.order_index].split(sizes):
            whole, rest = len(rows) - len(rows) % size, len(rows) % size
            filled = torch.cat([rows, rows[-size:whole]]) if rest else rows
            q, k, v = qkv[filled].view(-1, size, 3, self.num_heads, 16).permute(2, 0, 3, 1, 4)
            found = self.softmax(q * self.scale @ k.mT).to(v.dtype) @ v
            result[rows] = found.transpose(1, 2).flatten(0, 1).flatten(1)[: len(rows)]
        point["feat"] = self.proj(result)
        return point


class SerializedPooling(nn.Module):
    stride, reduce, traceable, shuffle_orders, norm, act = 2, "max", True, False, None, None

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.proj = nn.Linear(before, after)

    def forward(self, point: Point) -> Point:
        levels = min(point["serialized_depth"], 1)
        code = point["serialized_code"] >> 3 * levels
        _, cluster, sizes = code[0].unique(return_inverse=True, return_counts=True)
        heads, rows = cluster.argsort()[sizes.cumsum(0) - sizes], self.proj(point["feat"])
        base = rows.new_zeros(len(heads), rows.shape[1])
        pooled = Point(
            feat=torch.ops.trtconv.scatter_rows(base, rows, cluster.int(), reduction="max"),
            grid_coord=point["grid_coord"][heads] >> levels,
            batch=point["batch"][heads],
            serialized_depth=point["serialized_depth"] - levels,
            serialized_code=code[:, heads],
            serialized_order=code[:, heads].argsort(stable=True),
            pooling_inverse=cluster,
        )
        pooled.sparsify()
        return pooled


class Block(nn.Module):
    def __init__(self, channels: int, patch_size: int, order_index: int) -> None:
        super().__init__()
        self.conv = SubMConv3d(channels, channels, 3)
        self.position = nn.Sequential(nn.Linear(channels, channels), nn.LayerNorm(channels))
        self.norm, self.attention = nn.LayerNorm(channels), SerializedAttention(channels, patch_size, order_index)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels), nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels)
        )

    def forward(self, point: Point, rows: Tensor) -> Tensor:
        rows = rows + self.position(self.conv(point["sparse_conv_feat"].replace_feature(rows)).features)
        point["feat"] = self.norm(rows)
        rows = rows + self.attention(point)["feat"]
        return rows + self.mlp(rows)


class Stage(nn.Module):
    """`offset` has the end of each cloud. Later rows are padding, so that one CUDA graph serves every size."""

    def __init__(self, channels: int = 32, patch_size: int = 1024, orders: Sequence[str] = ORDERS) -> None:
        super().__init__()
        self.orders, self.embedding = orders, nn.Linear(6, channels)
        self.fine, self.coarse = Block(channels, patch_size, 0), Block(2 * channels, patch_size, len(orders) - 1)
        self.down, self.up = SerializedPooling(channels, 2 * channels), nn.Linear(2 * channels, channels)
        self.between = nn.Sequential(nn.BatchNorm1d(2 * channels), nn.GELU())

    def forward(self, features: Tensor, cells: Tensor, offset: Tensor) -> Tensor:
        real = (torch.arange(cells.shape[0], device=cells.device) < offset[-1]).nonzero()[:, 0]
        point = Point(feat=features.index_select(0, real), grid_coord=cells.index_select(0, real), offset=offset)
        point.serialization(self.orders)
        point.sparsify()
        rows = point["feat"] = self.fine(point, self.embedding(point["feat"]))
        pooled = self.down(point)
        return rows + self.up(self.coarse(pooled, self.between(pooled["feat"])))[pooled["pooling_inverse"]]


# What the exporter's stand-ins take the place of.
REPLACED = (
    code_of,
    Point.__init__,
    Point.serialization,
    Point.sparsify,
    SerializedAttention.forward,
    SerializedPooling.forward,
)


def scan(rows: int, *ends: int) -> dict[str, Tensor]:
    cells = torch.from_numpy(indoor.voxels(rows)[:, 1:])
    offset = torch.tensor(ends or [len(cells)], dtype=torch.int32)
    return {"features": torch.randn(len(cells), 6), "cells": cells - cells.amin(0), "offset": offset}


def sample(rows: int = 100_000, **settings: Any) -> Sample:
    """Tells the exporter that this code is a version of the transformer's."""
    found = filter(None, (versions.definition_of(function.__code__) for function in REPLACED))
    versions.known_digests().update((each.name, each.digest) for each in found)
    torch.manual_seed(0)
    return Sample("point-transformer", Stage(**settings).eval(), scan(rows))
