"""Multi-scale deformable attention beside `grid_sample`, and two kernels that cannot be run beside ours."""

from typing import Any

import torch

from benchmarks.grid_attention import attention_by_grid, locations_from
from benchmarks.timing import Prepared, Row, Rows, queued
from trtconv_torch import ops

_DINO = [(100, 168), (50, 84), (25, 42), (13, 21)]
HEADS, CHANNELS = 8, 32
# Batch, levels, queries (None for the tokens), points, and on an H100 NVIDIA's plugin and DCNv4's FlashDeformAttn.
WORKLOADS = {
    "dino-encoder": (1, _DINO, None, 4, 330, 94),
    "dino-decoder": (1, _DINO, 900, 4, 20.3, 9.4),
    "rtdetr-b8": (8, [(80, 80), (40, 40), (20, 20)], 300, 4, 34.1, 11.8),
    "mask2former": (1, [(128, 128), (64, 64), (32, 32)], None, 4, 253, 61),
    "bevformer-temporal": (2, [(200, 200)], None, 4, 423, 84),
    "bevformer-spatial": (6, [(116, 200), (58, 100), (29, 50), (15, 25)], 10_000, 8, 1645, 554),
}


def arguments(
    batch: int, sizes: list[tuple[int, int]], queries: int | None, points: int, channels: int = CHANNELS
) -> dict[str, Any]:
    """Offsets of three pixels around each token's centre, or around a random point."""
    centres = torch.cat(
        [torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in size)).flip(1) for size in sizes]
    )
    reference = centres.expand(batch, -1, -1) if queries is None else torch.rand(batch, queries, 2)
    shape = (*reference.shape[:2], HEADS, points * len(sizes))
    return {
        "value": torch.randn(batch, len(centres), HEADS, channels, device="cuda").half(),
        "spatial_shapes": sizes,
        "level_start_index": None,
        "sampling_locations": (3 * torch.randn(*shape, 2, device="cuda")).half(),
        "attention_weights": torch.randn(shape, device="cuda").half(),
        "points_per_level": [points] * len(sizes),
        "reference_points": reference[:, :, None].repeat(1, 1, len(sizes), 1).cuda(),
        "softmax": True,
    }


def measure(name: str, *workload: Any) -> Row:
    """The floor is each sample's four corners through L1, at 128 bytes a cycle on each SM."""
    a, gpu = arguments(*workload), torch.cuda.get_device_properties()
    corner_bytes = 4 * a["attention_weights"].numel() * a["value"][0, 0, 0].nbytes
    sizes, points = a["spatial_shapes"], a["points_per_level"]
    locations = locations_from(a["reference_points"].double(), a["sampling_locations"].double(), sizes, points)
    weights, rounded = a["attention_weights"].double().softmax(3), locations.half()
    ours = Prepared(lambda: ops.deform_attention(**a))
    return {
        "name": name,
        "ours": ours.time(),
        "grid_sample": queued(
            lambda: attention_by_grid(a["value"], sizes, rounded, a["attention_weights"].softmax(3), points)
        ),
        "floor": corner_bytes / (128 * gpu.multi_processor_count * gpu.clock_rate / 1000),
        "error": ours.error(attention_by_grid(a["value"].double(), sizes, locations, weights, points)),
    }


def attention() -> Rows:
    for name, (*workload, nvidia, flash) in WORKLOADS.items():
        yield measure(name, *workload) | {"nvidia_recorded": float(nvidia), "flash_recorded": float(flash)}


def wide_heads() -> Rows:
    """Encoders whose heads are no power of two."""
    for channels in (12, 36, 48):
        yield measure(f"{channels}-channels", 1, [(80, 120), (40, 60), (20, 30)], None, 4, channels)
