"""python -m benchmarks [SUITE...] [--json FILE]"""

import argparse
import sys

import torch

from benchmarks import deformable, engines, masked, points, tile_rule, volumetric
from benchmarks.timing import Row
from trtconv.files import write_json

SUITES = {
    "deform_conv": deformable.convolution,
    "deform_sample": deformable.sampling,
    "masked_conv": masked.convolution,
    "masked_by_share": masked.by_share,
    "conv3d": volumetric.convolution,
    "points": points.clouds,
    "tile_rule": tile_rule.against_the_best,
    "engines": engines.whole_models,
}


def is_right(row: Row) -> bool:
    """Holds each of its errors, such as "fp32_error", to the tolerance of that name, or else to the row's."""
    usual = row.get("tolerance", 1e-3)
    return all(row[key] <= row.get(key.replace("error", "tolerance"), usual) for key in row if key.endswith("error"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Times are in microseconds. Every result is checked.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; the default is all")
    parser.add_argument("--json", default="build/benchmarks.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"there is no suite {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    suites: dict[str, list[Row]] = {}
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    for name in arguments.suites or SUITES:
        print(f"{name}:")
        suites[name] = []
        for row in SUITES[name]():
            suites[name].append(row)
            print(
                "  "
                + " ".join(
                    f"{key}={value:.4g}" if isinstance(value, float) else f"{value}" for key, value in row.items()
                ),
                flush=True,
            )
        write_json(arguments.json, {**machine, "suites": suites})
    if wrong := [row["name"] for rows in suites.values() for row in rows if not is_right(row)]:
        sys.exit(f"Beyond their tolerance: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
