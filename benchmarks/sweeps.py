"""Layers drawn anew on each run, so that a cliff between the tables' shapes shows. TRTCONV_SWEEP_SEED repeats a run."""

import math
import os
import random
import statistics
from collections.abc import Callable

from benchmarks import attention, deformable, masked, offset_conv, points, sparse, volumetric
from benchmarks.timing import Row, Rows

_WIDTHS = (16, 24, 32, 48, 64, 64, 96, 128, 128, 160, 192, 256, 256, 384, 512)


def _name(*shape: object) -> str:
    return "-".join(map(str, shape))


def deformable_shape(pick: random.Random) -> tuple[int, ...]:
    """As `deformable.IRREGULAR` has them. Wide layers have small maps, and the offsets stay within 256 MiB."""
    channels = pick.choice((3, 7, *_WIDTHS))
    groups = pick.choice([count for count in (1, 1, 1, 1, 1, 1, 4, 32, channels) if channels % count == 0])
    columns = channels if groups > 1 or (channels > 7 and pick.random() < 0.6) else pick.choice(_WIDTHS)
    offset_groups = pick.choice([count for count in (1, 1, 1, 1, 2, 4, 7, 8, 16) if channels % count == 0])
    kernel, stride, batch = pick.choice((1, 3, 3, 3, 3, 3, 5, 7)), pick.choice((1, 1, 1, 2)), pick.choice((1, 1, 2, 6))
    pixels = min(2 ** pick.uniform(17, 23) / max(channels, columns), 2**27 / (3 * offset_groups * kernel**2) / batch)
    height = round(math.sqrt(pixels / pick.uniform(1, 1.8)))
    size = height, round(pixels / height)
    return batch, channels, columns, *size, kernel, offset_groups, groups, pick.choice((1, 2, 2, 5, 10)), stride


def _deformable(pick: random.Random) -> Row:
    shape = deformable_shape(pick)
    return deformable.beside_torchvision(_name(*shape), shape)


def offset_conv_shape(pick: random.Random) -> tuple[int, ...]:
    channels, stride = pick.choice([width for width in _WIDTHS if width % 64 == 0]), pick.choice((1, 1, 1, 2))
    columns = channels if pick.random() < 0.6 else pick.choice(_WIDTHS)
    pixels = 2 ** pick.uniform(16, 23) / max(channels, columns) * stride**2
    height = round(math.sqrt(pixels / pick.uniform(1, 1.8)))
    return pick.choice((1, 1, 2, 6)), channels, columns, height, round(pixels / height), stride


def _offset_conv(pick: random.Random) -> Row:
    shape = offset_conv_shape(pick)
    return offset_conv.measure(_name(*shape), *shape)


def _encoder(pick: random.Random) -> Row:
    height, width = pick.randint(48, 128), pick.randint(64, 200)
    levels = pick.choice((1, 3, 3, 4, 4, 5))
    sizes = [(math.ceil(height / 2**level), math.ceil(width / 2**level)) for level in range(levels)]
    batch, points, channels = (
        pick.choice((1, 1, 2)),
        pick.choice((2, 4, 4, 8)),
        pick.choice((12, 16, 24, 32, 32, 36, 48, 64)),
    )
    name = _name(batch, height, width, levels, points, channels)
    return attention.measure(name, batch, sizes[:: pick.choice((1, -1))], None, points, channels)


def _masked(pick: random.Random) -> Row:
    sizes = pick.choice((1, 1, 4)), pick.choice(_WIDTHS), pick.randint(20, 200), pick.randint(20, 300)
    share = pick.choice((0.02, 0.1, 0.3))
    return masked.measure(_name(*sizes, share), *sizes, share)


def _volumetric(pick: random.Random) -> Row:
    kind = pick.choice(("dense", "strided", "thin", "thin strided", "depthwise", "depthwise strided", "transposed"))
    channels, columns = pick.choices(_WIDTHS[:9], k=2)
    if "thin" in kind:
        channels, columns = pick.choice(((pick.randint(1, 4), columns), (channels, pick.randint(1, 4))))
    kernel = pick.choice((3, 5, 7)) if "depthwise" in kind or channels <= 4 else 3
    size, columns = (
        (pick.randint(8, 32), *pick.choices(range(24, 96), k=2)),
        channels if "depthwise" in kind else columns,
    )
    return volumetric.measure(
        _name(kind, channels, columns, *size, kernel), kind, 1, channels, columns, size, kernel, None
    )


def _sparse(pick: random.Random) -> Row:
    shape = pick.choice((4, *_WIDTHS[:13])), pick.choice(_WIDTHS[:13]), pick.choice((1, 3, 10))
    return sparse.submanifold(_name(*shape), *shape)


def _flex(pick: random.Random) -> Row:
    shape = (
        round(2 ** pick.uniform(12, 18)),
        pick.choice((3, *_WIDTHS[:9])),
        pick.choice(_WIDTHS[:9]),
        pick.choice((8, 16, 20)),
    )
    return points.flex(_name(*shape), *shape)


# How to draw and measure a layer, how many, and the key of the baseline's time.
SWEEPS: dict[str, tuple[Callable[[random.Random], Row], int, str]] = {
    "deform_sweep": (_deformable, 200, "torchvision"),
    "offset_conv_sweep": (_offset_conv, 40, "in_series"),
    "encoder_sweep": (_encoder, 24, "floor"),
    "masked_sweep": (_masked, 16, "dense"),
    "conv3d_sweep": (_volumetric, 16, "cudnn"),
    "sparse_sweep": (_sparse, 16, "products"),
    "flex_sweep": (_flex, 16, "pytorch"),
}


def sweep(name: str) -> Rows:
    """The worst ten come last."""
    measure, count, baseline = SWEEPS[name]
    seed = int(os.environ.setdefault("TRTCONV_SWEEP_SEED", str(random.SystemRandom().randrange(2**31))))
    pick = random.Random(seed)
    rows = [(row := measure(pick)) | {"gain": row[baseline] / row["ours"], "seed": seed} for _ in range(count)]
    yield from sorted(rows, key=lambda row: -row["gain"])
    print(
        f"  The gain on {baseline} is {statistics.geometric_mean(row['gain'] for row in rows):.2f} in geometric mean."
    )
