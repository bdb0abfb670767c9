"""3D convolution beside cuDNN, PyTorch's own kernels and TensorRT."""

from typing import Any

import torch
from torch.nn import functional

from benchmarks.timing import Prepared, Row, Rows, features, queued, replayed
from trtconv_torch import ops

# Kind, batch, input and output channels, input size, kernel, and TensorRT 8.5's recorded time on an H200.
WORKLOADS = {
    "nnunet-32": ("dense", 1, 32, 32, (128, 128, 128), 3, 478),
    "r3d-64": ("dense", 8, 64, 64, (16, 56, 56), 3, 206),
    "c3d-256": ("dense", 8, 256, 256, (8, 28, 28), 3, 240),
    "psmnet-64": ("dense", 1, 64, 32, (48, 96, 312), 3, 611),
    "nnunet-stem": ("thin", 1, 1, 32, (128, 128, 128), 3, 339),
    "psmnet-head": ("thin", 1, 32, 1, (48, 96, 312), 3, 387),
    "x3d-depthwise": ("depthwise", 8, 56, 56, (16, 56, 56), 3, 1550),
    "mednext-depthwise-k5": ("depthwise", 1, 32, 32, (128, 128, 128), 5, 13109),
    "mednext-up-depthwise": ("depthwise transposed", 1, 64, 64, (64, 64, 64), 3, None),
    "psmnet-up": ("transposed", 1, 64, 32, (24, 48, 156), 3, 165),
    "nnunet-up": ("transposed", 1, 64, 32, (64, 64, 64), 2, 150),
    "video-decoder-out": ("thin", 1, 96, 3, (4, 480, 832), 3, None),
    "i3d-stem": ("thin strided", 4, 3, 64, (32, 224, 224), 7, None),
    "nnunet-down": ("strided", 2, 32, 64, (128, 128, 128), 3, None),
}


def measure(
    name: str,
    kind: str,
    batch: int,
    channels: int,
    columns: int,
    size: tuple[int, ...],
    kernel: int,
    recorded: float | None,
) -> Row:
    groups = channels if "depthwise" in kind else 1
    ours: Any
    theirs: Any
    window: dict[str, Any] = {"padding": (kernel - 1) // 2, "groups": groups, "stride": 1 + ("strided" in kind)}
    ours, theirs, shape = ops.conv3d, functional.conv3d, (columns, channels // groups)
    if "transposed" in kind:
        window |= {"stride": 2, "output_padding": kernel % 2}
        ours, theirs, shape = ops.conv_transpose3d, functional.conv_transpose3d, (channels, columns // groups)
    input, weight = features(batch, channels, *size), features(*shape, kernel, kernel, kernel, scale=0.05)
    prepared = Prepared(lambda: ours(input, weight, **window))
    row = {
        "name": name,
        "kind": kind,
        "ours": prepared.time(),
        "cudnn": replayed(lambda: theirs(input, weight, **window)),
        "tensorrt_recorded": recorded,
    }
    with torch.backends.cudnn.flags(enabled=False):
        linear = input.contiguous(), weight.contiguous()
        theirs(*linear, **window)
        row["pytorch"] = queued(lambda: theirs(*linear, **window), runs=3, wait_cycles=400_000)
        want = theirs(input[:1, :, :12].double(), weight.double(), **window)[:, :, :4]
    return row | {"error": prepared.error(want)}


def convolution() -> Rows:
    for name, layer in WORKLOADS.items():
        yield measure(name, *layer)
