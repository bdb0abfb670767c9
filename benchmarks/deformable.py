"""Deformable convolution beside dense cuDNN, which does the same arithmetic without sampling, and torchvision."""

import torch
import torchvision

from benchmarks.timing import Prepared, Rows, features, queued, replayed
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


def arguments(
    batch: int, channels: int, columns: int, height: int, width: int, kernel: int, groups: int
) -> dict[str, torch.Tensor]:
    samples = groups * kernel**2
    return {
        "input": features(batch, channels, height, width),
        "offset": features(batch, 2 * samples, height, width, scale=2),
        "weight": features(columns, channels, kernel, kernel, scale=0.05),
        "mask": features(batch, samples, height, width).sigmoid(),
    }


def _measure(name: str, shape: tuple[int, ...]) -> dict[str, object]:
    tensors, padding = arguments(*shape), shape[5] // 2

    def converted(dtype: torch.dtype) -> dict[str, torch.Tensor]:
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
