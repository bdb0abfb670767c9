"""Prints the TensorRT version, and each engine's time and profile on the .npz file beside it.

It stores the outputs and `bench`'s report there too, and needs no PyTorch.
"""

import json
import sys
from pathlib import Path
from typing import Any

import trtconv
from trtconv.arrays import load_arrays, save_arrays
from trtconv.building.backend import get_backend
from trtconv.files import write_json
from trtconv.runtime import measure


def measured(path: Path) -> dict[str, Any]:
    engine = trtconv.Engine(path)
    arrays = load_arrays(path.with_suffix(".npz"), list(engine.inputs))
    save_arrays(path.with_suffix(".out.npz"), engine(arrays))
    report = measure.benchmark(engine, arrays, 0.2)
    write_json(path.with_suffix(".json"), report)
    shares = {f"{kind}_share": share for kind, share in report["shares"].items()}
    return {
        "microseconds": 1000 * report["on_device"]["p50_ms"],
        "profile": {"mib": report["context_bytes"] / 2**20, **shares},
    }


if __name__ == "__main__":
    print(json.dumps([get_backend().name, [measured(Path(argument)) for argument in sys.argv[1:]]]))
