"""The cost model that chooses tiles and split-K, beside the best choice, on random shapes."""

import random

import torch

from benchmarks import deformable
from benchmarks.timing import Prepared, Rows, features
from trtconv import native
from trtconv_torch import ops

CHOICES = [(columns, splits) for columns in (32, 64, 128, 256) for splits in (0, 1, 2, 4, 8)]


def _random_layer(pick: random.Random) -> tuple[str, Prepared]:
    batch, channels, columns = (
        pick.choice([1, 1, 2, 4]),
        pick.choice([64, 128, 192, 256, 512]),
        pick.choice([48, 64, 96, 128, 256, 384, 512]),
    )
    height, width = pick.randint(8, 90), pick.randint(8, 120)
    name = f"{batch}x{channels}x{height}x{width}-{columns}"
    if pick.random() < 0.5:
        tensors = deformable.arguments(batch, channels, columns, height, width, 3, 1)
        return f"deform-{name}", Prepared(lambda: ops.deform_conv(**tensors, padding=1))
    input, weight = features(batch, channels, height, width), features(columns, channels, 3, 3)
    return f"conv-{name}", Prepared(lambda: torch.ops.trtconv.conv(input, weight, pads=[1] * 4))


def against_the_best(seed: int = 3, count: int = 24) -> Rows:
    pick = random.Random(seed)
    for _ in range(count):
        name, layer = _random_layer(pick)
        times = {choice: layer.time(native.Tactic(*choice, 0), 300) for choice in CHOICES}
        best = min(times, key=times.__getitem__)
        yield {
            "name": name,
            "ours": layer.time(None, 300),
            "best": times[best],
            "best_choice": f"{best[0]} columns, {best[1] or 'ruled'} splits",
        }
