"""Deformable convolution beside dense cuDNN, which does the same arithmetic without sampling, and torchvision."""

from typing import Any

import torch
import torchvision

from benchmarks.timing import Prepared, Row, Rows, features, queued, replayed
from trtconv_torch import ops

# Batch, input and output channels, height, width, kernel, offset groups.
WORKLOADS = {
    "centernet-16": (1, 512, 256, 16, 16, 3, 1),
    "centernet-64": (1, 128, 64, 64, 64, 3, 1),
    "centernet-128": (1, 64, 64, 128, 128, 3, 1),
    "centernet-128-b8": (8, 64, 64, 128, 128, 3, 1),
    "bevformer-c4": (6, 256, 256, 58, 100, 3, 1),
    "bevformer-c5": (6, 512, 512, 29, 50, 3, 1),
    "maskrcnn-c3": (1, 128, 128, 100, 168, 3, 1),
    "edvr": (5, 64, 64, 180, 320, 3, 8),
    "basicvsrpp": (1, 128, 64, 180, 320, 3, 16),
    "birefnet-k7": (1, 64, 256, 256, 256, 7, 1),
}


# The same, and then groups, the offsets' deviation in pixels, and the stride.
IRREGULAR = {
    "resnext": (1, 256, 256, 100, 168, 3, 1, 32, 2, 1),
    "depthwise-k7": (8, 192, 192, 28, 28, 7, 1, 192, 2, 1),
    "large-flow": (1, 128, 64, 180, 320, 3, 16, 1, 10, 1),
    "offset-per-channel": (1, 7, 64, 540, 960, 3, 7, 1, 2, 1),
    "four-a-group": (1, 32, 32, 270, 480, 3, 8, 1, 2, 1),
    "narrow-32": (1, 32, 64, 60, 80, 3, 1, 1, 2, 1),
    "width-96": (1, 96, 96, 80, 80, 3, 1, 1, 2, 1),
}


def arguments(
    batch: int,
    channels: int,
    columns: int,
    height: int,
    width: int,
    kernel: int,
    offset_groups: int,
    groups: int = 1,
    deviation: int = 2,
    stride: int = 1,
) -> dict[str, Any]:
    samples, size = offset_groups * kernel**2, (-(-height // stride), -(-width // stride))
    return {
        "input": features(batch, channels, height, width),
        "offset": features(batch, 2 * samples, *size, scale=deviation),
        "weight": features(columns, channels // groups, kernel, kernel, scale=0.05),
        "mask": features(batch, samples, *size).sigmoid(),
    }


def beside_torchvision(name: str, shape: tuple[int, ...]) -> Row:
    """In FP16 alone. The first image is checked."""
    tensors, window = arguments(*shape), dict[str, Any](padding=shape[5] // 2, stride=shape[9])
    linear = {key: tensor.contiguous() for key, tensor in tensors.items()}
    first = {key: (tensor if key == "weight" else tensor[:1]).double() for key, tensor in linear.items()}
    ours = Prepared(lambda: ops.deform_conv(**tensors, **window))
    error = ours.error(torchvision.ops.deform_conv2d(**first, **window))
    torchvision.ops.deform_conv2d(**linear, **window)
    # It launches several kernels for each group, all of which must be queued before the wait ends.
    theirs = queued(lambda: torchvision.ops.deform_conv2d(**linear, **window), 3, 4_000_000 + 300_000 * shape[7])
    return {"name": name, "ours": ours.time(budget=1000), "torchvision": theirs, "error": error}


def irregular() -> Rows:
    for name, shape in IRREGULAR.items():
        yield beside_torchvision(name, shape)


def _measure(name: str, shape: tuple[int, ...]) -> Row:
    tensors, padding = arguments(*shape), shape[5] // 2

    def converted(dtype: torch.dtype) -> dict[str, Any]:
        return {key: tensor.to(dtype).contiguous() for key, tensor in tensors.items()}

    half, single = converted(torch.float16), converted(torch.float32)
    want = torchvision.ops.deform_conv2d(**converted(torch.float64), padding=padding)
    ours = Prepared(lambda: ops.deform_conv(**tensors, padding=padding))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    ours_tf32 = Prepared(lambda: ops.deform_conv(**single, padding=padding))
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    return {
        "name": name,
        "ours": ours.time(),
        "dense": replayed(lambda: torch.conv2d(tensors["input"], tensors["weight"], padding=padding)),
        "torchvision": queued(lambda: torchvision.ops.deform_conv2d(**half, padding=padding)),
        "ours_tf32": ours_tf32.time(),
        "torchvision_fp32": queued(lambda: torchvision.ops.deform_conv2d(**single, padding=padding)),
        "error": max(ours.error(want), ours_tf32.error(want)),
        "workspace_mib": ours.launches[0].workspace.nbytes / 2**20,
    }


def convolution() -> Rows:
    for name, shape in WORKLOADS.items():
        yield _measure(name, shape)


# Batch, height, width, channels, and the published kernel's time on an H200, which cannot be run beside ours.
SAMPLING = {
    "internimage-1": (64, 56, 56, 64, 107),
    "internimage-2": (64, 28, 28, 128, 57),
    "internimage-3": (64, 14, 14, 256, 30),
    "internimage-4": (64, 7, 7, 512, 18),
    "internimage-det": (1, 200, 320, 64, 40),
}


def _measure_sampling(name: str, batch: int, height: int, width: int, channels: int, recorded: float) -> Row:
    groups = channels // 16
    tensors = [
        torch.randn(batch, height, width, size, device="cuda").half() * scale
        for size, scale in ((channels, 1), (groups * 18, 2), (groups * 9, 1))
    ]
    ours = Prepared(lambda: ops.deform_sample(tensors[0], tensors[1], tensors[2], 3, padding=1, groups=groups))
    first, offset, mask = (tensor[:2].double() for tensor in tensors)
    joined = torch.cat([tensor.unflatten(3, (groups, -1)) for tensor in tensors[1:]], 4).flatten(3)
    joined = torch.nn.functional.pad(joined, (0, -joined.shape[3] % 8))
    packed = Prepared(lambda: ops.deform_sample(tensors[0], joined, None, 3, padding=1, groups=groups))
    want = ops.deform_sample(first, offset, mask, 3, padding=1, groups=groups)
    return {
        "name": name,
        "ours": ours.time(),
        "packed": packed.time(),
        "packed_error": packed.error(want),
        "dcnv4_recorded": float(recorded),
        "error": ours.error(want),
    }


def sampling() -> Rows:
    for name, shape in SAMPLING.items():
        yield _measure_sampling(name, *shape)
