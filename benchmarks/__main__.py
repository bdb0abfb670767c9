"""python -m benchmarks [SUITE...] [--json FILE]"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import (
    attention,
    boxes,
    cameras,
    deformable,
    engines,
    masked,
    models,
    offset_conv,
    points,
    sparse,
    sweeps,
    timed_choice,
    training,
    volumetric,
)
from benchmarks.timing import Row, Rows
from trtconv.files import write_json

SUITES: dict[str, Callable[[], Rows]] = {
    "deform_conv": deformable.convolution,
    "deform_irregular": deformable.irregular,
    "offset_conv": offset_conv.packs,
    "deform_sample": deformable.sampling,
    "deform_attention": attention.attention,
    "wide_heads": attention.wide_heads,
    "masked_conv": masked.convolution,
    "masked_by_share": masked.by_share,
    "pyramids": masked.pyramids,
    "conv3d": volumetric.convolution,
    "points": points.clouds,
    "bev_pool": cameras.pooling,
    "camera_attention": cameras.attention,
    "sparse": sparse.backbones,
    "sparse_layers": sparse.layers,
    "sparse_eager": sparse.eager,
    "knn": points.neighbours,
    "nms": boxes.suppression,
    "deformable_steps": training.deformable_steps,
    "other_steps": training.other_steps,
    "timed_choice": timed_choice.against_the_best,
    **{name: partial(sweeps.sweep, name) for name in sweeps.SWEEPS},
    **{name: partial(engines.measure, name) for name in models.SUITES},
}
# They build many more engines, which takes TensorRT minutes.
ON_REQUEST = ("precisions", "int8", "native_3d")
# These are timed again in a process that keeps to the kernels that every GPU gets.
ALSO_PORTABLE = (
    "deform_conv",
    "deform_irregular",
    "deform_sweep",
    "offset_conv",
    "masked_conv",
    "pyramids",
    "conv3d",
    "points",
    "sparse",
    "sparse_layers",
)


def is_right(row: Row) -> bool:
    """Holds each of its errors, such as "fp32_error", to the tolerance of that name, or else to the row's."""
    usual = row.get("tolerance", 1e-3)
    return all(row[key] <= row.get(key.replace("error", "tolerance"), usual) for key in row if key.endswith("error"))


def shown(row: Row) -> Row:
    words = (f"{key}={value:.4g}" if isinstance(value, float) else f"{value}" for key, value in row.items())
    print(" ", *words, flush=True)
    return row


def add_portable_times(suites: dict[str, list[Row]], path: Path) -> None:
    names = [name for name in suites if name in ALSO_PORTABLE]
    if not names or os.environ.get("TRTCONV_PORTABLE") == "1":
        return
    print("With TRTCONV_PORTABLE=1:", flush=True)
    command = [sys.executable, "-m", "benchmarks", *names, "--json", str(path)]
    subprocess.run(command, env=os.environ | {"TRTCONV_PORTABLE": "1"}, check=True)
    for name, rows in json.loads(path.read_text())["suites"].items():
        times = {row["name"]: row["ours"] for row in rows}
        for row in suites[name]:
            row["portable"] = times[row["name"]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Times are in microseconds. Every result is checked.")
    choices = f"of {', '.join(SUITES)}; the default is all but {' and '.join(ON_REQUEST)}"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=choices)
    parser.add_argument("--json", default="build/benchmarks.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"there is no suite {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    names = arguments.suites or [name for name in SUITES if name not in ON_REQUEST]
    Path(arguments.json).parent.mkdir(parents=True, exist_ok=True)
    torch.backends.cudnn.benchmark = True
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    suites: dict[str, list[Row]] = {}
    seconds: dict[str, float] = {}
    for name in names:
        print(f"{name}:", flush=True)
        torch.manual_seed(0)
        start = time.monotonic()
        suites[name] = [shown(row) for row in SUITES[name]()]
        seconds[name] = round(time.monotonic() - start, 1)
        write_json(arguments.json, {**machine, "seconds": seconds, "suites": suites})
        torch.cuda.empty_cache()
    add_portable_times(suites, Path(arguments.json).with_suffix(".portable.json"))
    write_json(arguments.json, {**machine, "seconds": seconds, "suites": suites})
    if wrong := [row["name"] for rows in suites.values() for row in rows if not is_right(row)]:
        sys.exit(f"Beyond their tolerance: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
