"""Sparse voxel convolution on a LiDAR scene and in a room."""

import importlib
import importlib.util
import itertools
import math
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from benchmarks import indoor
from benchmarks.points import mebibytes
from benchmarks.timing import GroupLaunch, Prepared, Row, Rows, features, replayed
from samples.centerpoint import scene
from trtconv.operators.int8 import SPARSE_CONV_INT8
from trtconv.operators.sparse import SPARSE_CONV, SPARSE_MAP, lines_pay, order_pays
from trtconv_torch import SparseTensor, kernels, ops
from trtconv_torch.calls import Call

SPCONV_TRITON_RECORDED = 2726.0  # On an H200. Its first call tunes for minutes.
_WINDOW = {"kernel_shape": (3,) * 3, "pads": (1,) * 6}


def _backbone(x: Tensor, voxels: Tensor, weights: list[Tensor], frames: int, capacity: int, is_sorted: bool) -> Tensor:
    """The nodes that `build` makes. Layers that keep their width are submanifold ones."""
    trtconv, sites, count = torch.ops.trtconv, voxels, None
    grid: dict[str, Any] = {"spatial_shape": scene.GRID, "batch_size": frames}
    cells = trtconv.sparse_cells(sites, kernel_shape=(1,) * 3, **grid, is_sorted=1)[1] if is_sorted else None
    for (columns, *_, channels), stage in itertools.groupby(weights, key=lambda weight: weight.shape):
        inputs, input_count, window = sites, count, _WINDOW | {"strides": (1 + (columns != channels),) * 3}
        layers, lines = list(stage), int(cells is not None and lines_pay((columns, channels)))
        search = {} if cells is None else {"cells": cells, **grid, "lines": lines}
        if columns != channels:
            grid = grid | {"spatial_shape": [(size + 1) // 2 for size in grid["spatial_shape"]]}
            rows = min(capacity, frames * math.prod(grid["spatial_shape"]))
            sites, cells, count, _ = trtconv.sparse_cells(sites, count, **window, **grid, capacity=rows)
        neighbours = trtconv.sparse_map(inputs, sites, input_count, count, **window, **search)
        usual = int(len(voxels) / 3 ** math.log2(columns / 16))
        sorts = not lines and order_pays(27, usual, [(columns, 2 * channels)] * len(layers))
        order = trtconv.sparse_order(neighbours, count, sorts_all=1) if sorts else None
        for weight in layers:
            x = trtconv.sparse_conv(x, neighbours, weight.flatten(1, 3), count, order=order, lines=lines)
    return x


def _in_fp64(values: Tensor, indices: Tensor, weights: list[Tensor]) -> Tensor:
    """Sorted by cell."""
    x = SparseTensor(values.double(), indices, scene.GRID)
    for weight in map(Tensor.double, weights):
        keeps_width = weight.shape[0] == weight.shape[-1]
        x = ops.submanifold_conv(x, weight) if keeps_width else ops.sparse_conv(x, weight, stride=2, padding=1)
    return ops.merge_sites(x).features


def _in_int8(layers: list[kernels.Launch]) -> Row:
    """The same layers on the same maps, with random integers. The error is the largest, in steps of the output."""

    def words(*shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, shape, device="cuda", dtype=torch.int32)

    twins, worst = [], 0
    for layer in layers:
        values, neighbours, weight, count = layer._call.inputs[:4]
        assert values is not None and neighbours is not None and weight is not None
        packed = words(len(values), values.shape[1] // 4), neighbours, words(*weight.shape[:2], weight.shape[2] // 4)
        scale = torch.full(weight.shape[:1], weight[0].numel() ** -0.5 / 128, device="cuda")
        order = layer._call.inputs[SPARSE_CONV.port("order")]
        attributes = {"output_step": 1.0, "float_output": 0, "lines": layer.attributes["lines"]}
        call = Call(SPARSE_CONV_INT8, [*packed, count, None, None, scale, None, order], attributes)
        twins.append(kernels.Launch(call))
        with torch.no_grad():
            rows = None if count is None else int(count)
            got, want = (outputs[1][:rows].view(torch.int8).int() for outputs in (twins[-1](), call.reference()))
        worst = max(worst, int((got - want).abs().max()))
    return {
        "layers": replayed(lambda: [layer() for layer in layers]),
        "layers_int8": replayed(lambda: [twin() for twin in twins]),
        "int8_error": worst,
        "int8_tolerance": 1,
    }


def _centerpoint(name: str, is_sorted: bool = True, copies: int = 1, capacity: int = 2, int8: bool = False) -> Row:
    """As in an engine: every stage has a capacity of so many times the input's rows, and a count on the device."""
    one = torch.from_numpy(scene.voxels()).cuda()
    one = one.unique(dim=0) if is_sorted else one
    indices = torch.cat([one + one.new_tensor([image, 0, 0, 0]) for image in range(copies)])
    widths = [width for stage in (16, 32, 64, 128) for width in [stage] * 5]
    weights = [
        torch.randn(b, 3, 3, 3, a, device="cuda").half() * (9 * a) ** -0.5 for a, b in itertools.pairwise(widths)
    ]
    values = features(len(indices), 16)
    ours = Prepared(lambda: _backbone(values, indices, weights, copies, capacity * len(indices), is_sorted))
    layers = [launch for launch in ours.launches if launch._call.operator is SPARSE_CONV]
    hashed = [x for x in ours.launches if x._call.operator is SPARSE_MAP and not x.attributes["batch_size"]]
    maps: list[Any] = [launch for launch in ours.launches if launch not in layers + hashed]
    maps += [GroupLaunch(hashed)] if hashed else []  # They share their table.
    row = {
        "name": name,
        "rows": len(indices),
        "ours": replayed(lambda: [launch() for launch in maps + layers]),
        "of_which_maps": replayed(lambda: [launch() for launch in maps]),
    }
    if int8:
        row |= _in_int8(layers)
    # The tolerance is that of a whole model.
    error = ours.error(_in_fp64(values[: len(one)], one, weights), 1e-2)
    return row | {"error": error, "tolerance": 1e-2, "mib": mebibytes(ours)}


def submanifold(name: str, channels: int, columns: int, sweeps: int = 10, layers: int = 1) -> Row:
    """With their map, beside a dense product of the size that the real taps have."""
    indices = torch.from_numpy(scene.voxels(sweeps=sweeps)).cuda()
    values = features(len(indices), channels)
    weight = torch.randn(columns, 3, 3, 3, channels, device="cuda").half() * (9 * channels) ** -0.5

    def run(dtype: torch.dtype, count: int) -> Tensor:
        x = SparseTensor(values.to(dtype), indices, scene.GRID, 1)
        return [ops.submanifold_conv(x, weight.to(dtype)).features for _ in range(count)][-1]

    ours = Prepared(lambda: run(torch.float16, layers))
    gathered, matrix = features(int((ours.launches[0].outputs[0] >= 0).sum()), channels), features(channels, columns)
    products = layers * replayed(lambda: gathered @ matrix)
    return {"name": name, "ours": ours.time(), "products": products, "error": ours.error(run(torch.float64, 1))}


def backbones() -> Rows:
    yield _centerpoint("centerpoint", int8=True)
    yield _centerpoint("centerpoint-shuffled", is_sorted=False) | {"spconv_triton_recorded": SPCONV_TRITON_RECORDED}
    yield _centerpoint("centerpoint-capacity-8", capacity=8)
    yield _centerpoint("centerpoint-x10", copies=10)
    yield submanifold("wide-256", 256, 256, layers=4)


def _layer(name: str, indices: Tensor, channels: int) -> Row:
    """With its map given, and its order if a block of four such layers would have one."""
    neighbours = torch.ops.trtconv.sparse_map(indices, indices, **_WINDOW)
    values, weight = features(len(indices), channels), features(channels, 27, channels, scale=(9 * channels) ** -0.5)
    row: Row = {"name": name}
    order = None
    if order_pays(27, len(indices), [(channels, 2 * channels)] * 4):
        sorting = Prepared(lambda: torch.ops.trtconv.sparse_order(neighbours, sorts_all=1))
        order, row["sorting"] = sorting.result, sorting.time()
    ours = Prepared(lambda: torch.ops.trtconv.sparse_conv(values, neighbours, weight, order=order))
    want = torch.ops.trtconv.sparse_conv(values.double(), neighbours, weight.double())
    if importlib.util.find_spec("ocnn"):
        theirs, by_row = importlib.import_module("ocnn.nn.kernels").conv_fwd_implicit_gemm, neighbours.T.contiguous()
        row["ocnn_error"] = float((theirs(values, weight, None, by_row) - want).norm() / want.norm())
        row["ocnn"] = replayed(lambda: theirs(values, weight, None, by_row))
    return row | {"ours": ours.time(), "error": ours.error(want)}


def layers() -> Rows:
    room, street = (torch.from_numpy(voxels).cuda() for voxels in (indoor.voxels(), scene.voxels()))
    for channels in (32, 96, 128):
        yield _layer(f"room-{channels}", room, channels)
        yield _layer(f"room-{channels}-sorted", room.unique(dim=0), channels)
        yield _layer(f"lidar-{channels}", street, channels)


def eager() -> Rows:
    """MinkUNet18's forward pass in training mode under autocast, by the wall clock."""
    model, scan = indoor.MinkUNet18().cuda().train(), [x.cuda() for x in indoor.scan(150_000).values()]

    def microseconds(rows: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.float16):
            model(*(x[:rows] for x in scan))
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start)

    for name, step in (("same rows", 0), ("changing rows", 37)):
        times = [microseconds(len(scan[0]) - step * call) for call in range(14)]
        yield {"name": f"minkunet, {name}", "ours": statistics.median(times[3:])}
