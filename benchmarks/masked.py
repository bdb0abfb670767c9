"""Sparse-mask convolution, with its listing and filling, beside dense cuDNN and a gather, GEMM and scatter."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import GroupLaunch, Prepared, Row, Rows, features, replayed
from samples.ceasc.model import LEVELS
from trtconv_torch import ops

# Batch, channels, height, width, and the share of active pixels.
WORKLOADS = {
    "ceasc-p3-10": (1, 512, 100, 168, 0.1),
    "ceasc-p3-30": (1, 512, 100, 168, 0.3),
    "ceasc-p3-b8-10": (8, 512, 100, 168, 0.1),
    "ceasc-p4-10": (1, 512, 50, 84, 0.1),
    "fine-p2-2": (1, 256, 200, 336, 0.02),
}


def _gather_time(input: Tensor, mask: Tensor, weight: Tensor) -> float:
    """The padded input and the indices are given for free."""
    padded = torch.nn.functional.pad(input, (1, 1, 1, 1)).movedim(1, -1).contiguous()
    image, _, y, x = mask.nonzero(as_tuple=True)
    taps = torch.arange(9, device="cuda")
    sources = ((image * padded.shape[1] + y)[:, None] + taps // 3) * padded.shape[2] + x[:, None] + taps % 3
    rows, matrix, targets = padded.flatten(0, 2), weight.movedim(1, -1).flatten(1), mask.flatten().nonzero()[:, 0]
    return replayed(
        lambda: input.new_zeros(mask.numel(), len(weight)).index_copy_(0, targets, rows[sources].flatten(1) @ matrix.T)
    )


def measure(name: str, batch: int, channels: int, height: int, width: int, share: float) -> Row:
    input, weight = features(batch, channels, height, width), features(channels, channels, 3, 3, scale=0.02)
    mask = (torch.rand(batch, 1, height, width, device="cuda") < share).int()
    ours = Prepared(lambda: ops.masked_conv2d(input, mask, weight, padding=1))
    return {
        "name": name,
        "share": share,
        "ours": ours.time(),
        "dense": replayed(lambda: torch.conv2d(input, weight, padding=1)),
        "gather": _gather_time(input, mask, weight),
        "error": ours.error(torch.conv2d(input[:1].double(), weight.double(), padding=1) * mask[:1]),
    }


def convolution() -> Rows:
    for name, shape in WORKLOADS.items():
        yield measure(name, *shape)


def by_share() -> Rows:
    for share in (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0):
        yield measure(f"ceasc-p3-{round(100 * share)}", *WORKLOADS["ceasc-p3-10"][:4], share)


def _pyramid(name: str, layer: Callable[[Tensor, Tensor], Tensor], channels: int, towers: int) -> Row:
    """The error is that of the group against its members alone."""
    weights = [features(channels, channels, 3, 3, scale=0.02) for _ in range(towers)]
    alone = [Prepared(partial(layer, features(1, channels, *size), weight)) for weight in weights for size in LEVELS]
    members, wanted = [one.launches[-1] for one in alone], [one.result.double() for one in alone]
    for number, member in enumerate(members):
        index = [port.name for port, _ in member._call.present].index("weight")
        member.tensors[index].data = members[number - number % len(LEVELS)].tensors[index].data
    in_series = replayed(lambda: [member() for member in members])
    for one in alone:
        one.result.zero_()
    row = {"name": name, "ours": replayed(GroupLaunch(members)), "in_series": in_series}
    return row | {"error": max(one.error(want) for one, want in zip(alone, wanted, strict=True))}


def pyramids() -> Rows:
    """One depth of a head whose five levels share their weights, as one launch and as one for each."""

    def masked(input: Tensor, weight: Tensor) -> Tensor:
        return ops.masked_conv2d(input, torch.rand_like(input[:, :1]) < 0.1, weight, padding=1)

    def deformable(input: Tensor, weight: Tensor) -> Tensor:
        return ops.deform_conv(input, features(1, 18, *input.shape[2:], scale=2), weight, padding=1)

    yield _pyramid("masked, two towers of 512", masked, 512, 2)
    yield _pyramid("deformable, one tower of 256", deformable, 256, 1)
