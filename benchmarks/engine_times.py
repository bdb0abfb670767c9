"""Prints the TensorRT version, and each engine's microseconds on the .npz file beside it.

It stores the outputs there too, and needs no PyTorch.
"""

import json
import statistics
import sys
from pathlib import Path

import trtconv
from trtconv.arrays import load_arrays, save_arrays
from trtconv.building.backend import get_backend
from trtconv.runtime import measure


def microseconds(path: Path) -> float:
    engine = trtconv.Engine(path)
    arrays = load_arrays(path.with_suffix(".npz"), list(engine.inputs))
    save_arrays(path.with_suffix(".out.npz"), engine(arrays))
    inputs = measure.to_device(engine, arrays)
    return 1000 * statistics.median(measure.device_milliseconds(engine, inputs, 0.2))


if __name__ == "__main__":
    print(json.dumps([get_backend().name, [microseconds(Path(argument)) for argument in sys.argv[1:]]]))
