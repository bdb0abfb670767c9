"""Point-cloud operators beside PyTorch. Each comes at two sizes, which shows how time and memory grow."""

import torch
from torch import Tensor

from benchmarks.timing import Prepared, Row, Rows, features, replayed
from samples.centerpoint import scene
from trtconv_torch import ops


def mebibytes(prepared: Prepared) -> float:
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
        "mib": mebibytes(ours),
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
        "mib": mebibytes(ours),
    }


def clouds() -> Rows:
    yield _max_pool("maxpool-100k", 100_000, 30_000)
    yield _max_pool("maxpool-200k", 200_000, 50_000)
    yield _max_pool("maxpool-2m", 2_000_000, 500_000)
    yield flex("flex-32k", 2**15)
    yield flex("flex-105k", 2**20 // 10)
    yield flex("flex-1m", 2**20)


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
