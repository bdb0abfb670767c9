"""Point-cloud operators beside PyTorch. Each comes at two sizes, which shows how time and memory grow."""

import itertools
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.timing import GroupLaunch, Prepared, Row, Rows, features, replayed
from samples.centerpoint import scene
from trtconv.operators.int8 import SPARSE_CONV_INT8
from trtconv.operators.sparse import SPARSE_CONV, SPARSE_MAP, SPARSE_ORDER, SPARSE_SITES, order_pays
from trtconv.operators.spec import Operator
from trtconv_torch import SparseTensor, kernels, ops, sparse_tensor
from trtconv_torch.calls import Call
from trtconv_torch.sparse_tensor import Geometry

SPCONV_TRITON_RECORDED = 2726.0  # On an H200. Its first call tunes for minutes.


def _mebibytes(prepared: Prepared) -> float:
    return sum(tensor.nbytes for launch in prepared.launches for tensor in (launch.workspace, *launch.outputs)) / 2**20


def _max_pool(name: str, rows: int, outputs: int) -> Row:
    values, targets = features(rows, 64), torch.randint(outputs, (rows,), device="cuda", dtype=torch.int32)
    sources, index = torch.arange(rows, device="cuda", dtype=torch.int32), targets.long()[:, None].expand(-1, 64)
    ordered, order = targets.sort()
    ours = Prepared(lambda: ops.direct_max_pool(sources, targets, values, outputs)[0])
    presorted = Prepared(lambda: ops.direct_max_pool(order.int(), ordered, values, outputs, True)[0])

    def theirs() -> Tensor:
        return values.new_zeros(outputs, 64).scatter_reduce_(0, index, values, "amax", include_self=False)

    times = {"ours": ours.time(), "ours_sorted": presorted.time(), "pytorch": replayed(theirs)}
    return {
        "name": name,
        **times,
        "error": max(ours.error(theirs()), presorted.error(theirs())),
        "mib": _mebibytes(ours),
    }


def flex(name: str, size: int, channels: int = 64, columns: int = 64, count: int = 8) -> Row:
    values, theta, beta = (
        features(1, channels, size),
        features(3, channels, columns, scale=0.05),
        features(channels, columns, scale=0.05),
    )
    positions = torch.randn(1, 3, size, device="cuda")
    neighbours = (torch.arange(size, device="cuda") + torch.randint(-64, 65, (1, count, size), device="cuda")).clamp(
        0, size - 1
    )
    ours = Prepared(lambda: ops.flex_conv(values, theta, beta, neighbours, positions))
    rows, places, index, weight = (
        values[0].T.contiguous(),
        positions[0].T.contiguous(),
        neighbours[0].T.contiguous(),
        torch.cat([theta, beta[None]]).flatten(0, 1),
    )

    def theirs(dtype: torch.dtype = torch.float16) -> Tensor:
        factors = torch.nn.functional.pad(places[index] - places[:, None], (0, 1), value=1).to(dtype)
        return torch.bmm(factors.mT, rows.to(dtype)[index]).flatten(1) @ weight.to(dtype)

    return {
        "name": name,
        "ours": ours.time(),
        "pytorch": replayed(theirs),
        "error": ours.error(theirs(torch.float64).T[None]),
        "mib": _mebibytes(ours),
    }


def _backbone(x: SparseTensor, weights: list[Tensor]) -> Tensor:
    """Layers that keep their width are submanifold ones. Their maps are sorted where `build` would sort them."""
    for (columns, *_, channels), stage in itertools.groupby(weights, key=lambda weight: weight.shape):
        layers, geometry = list(stage), Geometry((3,) * 3, (1 + (columns != channels),) * 3, (1,) * 3, (1,) * 3)
        sites = x.sites if columns == channels else x.sites.strided(geometry)
        neighbours = sites.map_from(x.sites, geometry)
        sorts = order_pays(27, [(columns, channels * x.features.element_size())] * len(layers))
        order = torch.ops.trtconv.sparse_order(neighbours, sites.count) if sorts else None
        for weight in layers:
            output = torch.ops.trtconv.sparse_conv(
                x.features, neighbours, weight.flatten(1, 3), sites.count, order=order
            )
            x = x.replace_feature(output, sites)
    return x.features


def _with_shared_tables(launches: list[kernels.Launch]) -> list[Any]:
    """As `build` groups them."""

    def of(operator: Operator) -> list[kernels.Launch]:
        return [launch for launch in launches if launch._call.operator is operator]

    levels = itertools.groupby(of(SPARSE_MAP), key=lambda launch: launch.inputs[0].data_ptr())
    return [*of(SPARSE_SITES), *(GroupLaunch(list(level)) for _, level in levels), *of(SPARSE_ORDER)]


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
        order = layer._call.inputs[-1]
        call = Call(
            SPARSE_CONV_INT8, [*packed, count, None, None, scale, None, order], {"output_step": 1.0, "float_output": 0}
        )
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


def _centerpoint(name: str, sweeps: int, copies: int = 1, capacity: int = 2, int8: bool = False) -> Row:
    """As in an engine: every stage has a capacity of so many times the input's rows, and a count on the device."""
    one = torch.from_numpy(scene.voxels(sweeps=sweeps)).cuda()
    indices = torch.cat([one + one.new_tensor([image, 0, 0, 0]) for image in range(copies)])
    widths = [width for stage in (16, 32, 64, 128) for width in [stage] * 5]
    weights = [
        torch.randn(b, 3, 3, 3, a, device="cuda").half() * (9 * a) ** -0.5 for a, b in itertools.pairwise(widths)
    ]
    values = features(len(indices), 16)
    with (
        mock.patch.object(torch.compiler, "is_exporting", return_value=True),
        mock.patch.object(sparse_tensor, "OPEN", capacity * len(indices)),
    ):
        ours = Prepared(lambda: _backbone(SparseTensor(values, indices, scene.GRID, copies), weights))
    want = _backbone(
        SparseTensor(values[: len(one)].double(), one, scene.GRID), [weight.double() for weight in weights]
    )
    maps = _with_shared_tables(ours.launches)
    layers = [launch for launch in ours.launches if launch._call.operator is SPARSE_CONV]
    row = {
        "name": name,
        "rows": len(indices),
        "ours": replayed(lambda: [launch() for launch in maps + layers]),
        "of_which_maps": replayed(lambda: [launch() for launch in maps]),
    }
    if int8:
        row |= _in_int8(layers)
    # The tolerance is that of a whole model.
    return row | {"error": ours.error(want, 1e-2), "tolerance": 1e-2, "mib": _mebibytes(ours)}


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


def clouds() -> Rows:
    yield _max_pool("maxpool-100k", 100_000, 30_000)
    yield _max_pool("maxpool-200k", 200_000, 50_000)
    yield _max_pool("maxpool-2m", 2_000_000, 500_000)
    yield flex("flex-32k", 2**15)
    yield flex("flex-105k", 2**20 // 10)
    yield flex("flex-1m", 2**20)
    yield _centerpoint("centerpoint", 10, int8=True) | {"spconv_triton_recorded": SPCONV_TRITON_RECORDED}
    yield _centerpoint("centerpoint-capacity-8", 10, capacity=8)
    yield _centerpoint("centerpoint-x10", 10, 10)
    yield submanifold("wide-256", 256, 256, layers=4)


def neighbours() -> Rows:
    """The 16 nearest. The error is the share of a sample's neighbours that are not those of a full sort."""
    lidar = torch.from_numpy(scene.points(sweeps=40).copy()).float()
    for size in (2**13, 2**17, 10 * 2**17):
        for name, cloud in (("uniform", torch.rand(size, 3)), ("lidar", lidar[torch.randperm(len(lidar))[:size]])):
            yield _nearest(f"{name}-{len(cloud) // 1024}k", cloud.T[None].contiguous().cuda())


def _nearest(name: str, positions: Tensor) -> Row:
    ours = Prepared(lambda: ops.knn(positions, 16))
    distances = sum((axis[:64, None] - axis).square() for axis in positions[0])
    wrong = ours.result[0, :, :64] != torch.as_tensor(distances).argsort(dim=1, stable=True)[:, :16].T
    return {"name": name, "ours": ours.time(), "error": float(wrong.float().mean())}
