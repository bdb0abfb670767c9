"""Eager PyTorch by the wall clock, on contiguous tensors. A step is the forward pass and every gradient."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor

from benchmarks import attention, deformable
from benchmarks.grid_attention import attention_by_grid, locations_from
from benchmarks.timing import Prepared, Row, Rows, features, queued
from samples.centerpoint import scene
from trtconv_torch import ops


def _wall(work: Callable[[], object], calls: int = 10, wait: bool = True) -> float:
    """Without `wait`, it is the host's time."""
    times = []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if wait:
            torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def _step(forward: Callable[[], Tensor], leaves: list[Tensor]) -> tuple[float, float]:
    """Its time, and its peak of memory in MiB."""
    for leaf in leaves:
        leaf.requires_grad_()
    upstream = torch.randn_like(forward())

    def work() -> object:
        return torch.autograd.grad(forward(), leaves, upstream)

    work()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return _wall(work, 4), (torch.cuda.max_memory_allocated() - before) / 2**20


def _deformable(name: str, shape: tuple[int, ...]) -> Row:
    tensors, row = {key: tensor.contiguous() for key, tensor in deformable.arguments(*shape).items()}, {"name": name}
    for who, function in (("ours", ops.deform_conv), ("torchvision", torchvision.ops.deform_conv2d)):

        def forward(function: Any = function) -> Tensor:
            return function(**tensors, padding=shape[5] // 2)

        with torch.no_grad():
            times = {"host": _wall(forward, 30, wait=False), "forward": _wall(forward, 30)}
        times["step"], times["memory"] = _step(forward, list(tensors.values()))
        row |= {f"{who}_{key}": value for key, value in times.items()}  # type: ignore[misc]
    return row


def deformable_steps() -> Rows:
    for name, shape in deformable.WORKLOADS.items():
        yield _deformable(name, shape)


def _attention(name: str, workload: tuple[Any, ...]) -> Row:
    a = attention.arguments(*workload[:4])
    leaves = value, offsets, logits = [a[key] for key in ("value", "sampling_locations", "attention_weights")]
    sizes, points = a["spatial_shapes"], a["points_per_level"]
    a["spatial_shapes"] = torch.tensor(sizes, dtype=torch.int32, device="cuda")
    a["level_start_index"] = (
        torch.tensor([sum(h * w for h, w in sizes[:level]) for level in range(len(sizes))]).int().cuda()
    )

    def by_grid() -> Tensor:
        locations = locations_from(a["reference_points"].half(), offsets, sizes, points)
        return attention_by_grid(value, sizes, locations, logits.softmax(3), points)

    return _other(name, lambda: ops.deform_attention(**a), leaves) | {"grid_sample": _step(by_grid, leaves)[0]}


def _other(name: str, forward: Callable[[], Tensor], leaves: list[Tensor]) -> Row:
    row = {"name": name, "forward": Prepared(forward).time(), "step": _step(forward, leaves)[0]}
    upstream = torch.randn_like(forward())
    return row | {"step_on_gpu": queued(lambda: torch.autograd.grad(forward(), leaves, upstream), 3, 10_000_000)}


def _sparse(channels: int, neighbours: Tensor) -> Row:
    x, weight = features(neighbours.shape[1], channels), features(channels, 27, channels)
    return _other(f"sparse-{channels}", lambda: torch.ops.trtconv.sparse_conv(x, neighbours, weight), [x, weight])


def _flex(size: int) -> Row:
    leaves = x, theta, beta = [features(1, 64, size), features(3, 64, 64), features(64, 64)]
    near = torch.arange(size, device="cuda") + torch.randint(-64, 65, (1, 8, size), device="cuda")
    neighbours, positions = near.clamp(0, size - 1).int(), torch.rand(1, 3, size, device="cuda")
    return _other(f"flex-{size // 1024}k", lambda: ops.flex_conv(x, theta, beta, neighbours, positions), leaves)


def other_steps() -> Rows:
    for name, workload in attention.WORKLOADS.items():
        yield _attention(name, workload)
    sites = torch.from_numpy(scene.voxels()).cuda()
    neighbours = torch.ops.trtconv.sparse_map(sites, sites, kernel_shape=[3] * 3, pads=[1] * 6)
    yield from (_sparse(channels, neighbours) for channels in (16, 64, 128))
    yield from map(_flex, (2**15, 2**20))
