"""Builds each case in cases/, and with a GPU runs it. A case is an ONNX file, and an .npz of its inputs and outputs."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import trtconv
from trtconv.arrays import Array, save_arrays
from trtconv.building.backend import Backend
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv.operators import OPERATORS
from trtconv.precisions import PRECISIONS
from trtconv.scratch import scratch_folder

CASES = Path(__file__).with_name("cases")
# Of the L2 error against the result's norm. The inputs are exact in every precision.
TOLERANCES = {"fp32": 2e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1.6e-2}
Arrays = dict[str, Array]


def _split(engine: trtconv.Engine, arrays: Arrays) -> tuple[Arrays, Arrays]:
    inputs = {name: arrays[name] for name in engine.inputs}
    return inputs, {name: array for name, array in arrays.items() if name not in inputs}


def largest_error(got: Mapping[str, Array], want: Mapping[str, Array]) -> float:
    """Infinite for a wrong integer, a wrong shape or a NaN."""
    errors = [0.0]
    for name, expected in want.items():
        if name not in got or got[name].shape != expected.shape:
            return np.inf
        if expected.dtype.kind != "f":
            errors.append(0.0 if np.array_equal(got[name], expected) else np.inf)
        else:
            difference = np.linalg.norm((got[name].astype(float) - expected).ravel())
            errors.append(float(difference / (np.linalg.norm(expected.astype(float).ravel()) + 1e-30)))
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def _run_once(path: Path, arrays: Arrays) -> float:
    engine = trtconv.Engine(path, contexts=1)
    inputs, want = _split(engine, arrays)
    return largest_error(engine(inputs), want)


def _run_each_batch(path: Path, arrays: Arrays) -> float:
    engine = trtconv.Engine(path, contexts=1)
    parts = [{name: array[rows] for name, array in arrays.items()} for rows in (slice(3), slice(2, 3), slice(1, 3))]
    return max(largest_error(engine(inputs), want) for inputs, want in (_split(engine, part) for part in parts))


def _run_captured(path: Path, arrays: Arrays) -> float:
    """The graph is captured on other values than those that it is judged on."""
    engine = trtconv.Engine(path, contexts=1)
    inputs, want = _split(engine, arrays)
    for _ in range(2):
        engine({name: np.zeros_like(array) for name, array in inputs.items()})
    if not engine._pool.graph_count():
        raise Error("the engine could not be captured in a CUDA graph.")
    return largest_error(engine(inputs), want)


def _run_elsewhere(path: Path, arrays: Arrays) -> float:
    inputs, want = _split(trtconv.Engine(path, contexts=1), arrays)
    given, taken = path.with_name("in.npz"), path.with_name("out.npz")
    save_arrays(given, inputs)
    command = [sys.executable, "-m", "trtconv", "run", str(path), "--inputs", str(given), "-o", str(taken)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Error(f"a new process could not run the engine (status {done.returncode}): {done.stderr.strip()[-600:]}")
    return largest_error(dict(np.load(taken)), want)


class Check(NamedTuple):
    name: str
    case: str
    precision: str
    run: Callable[[Path, Arrays], float] = _run_once


# Graphs that have gone wrong on some TensorRT.
_GRAPHS = (
    Check("bilinear GridSample", "linear_sample", "fp16"),
    Check("bicubic GridSample", "cubic_sample", "fp16"),
    Check("3D skip join", "skip_join", "fp16"),
    Check("plugin inside If", "branch", "fp32"),
    Check("ConvTranspose", "upsampling", "bf16"),
    Check("uint8 frame", "frame", "fp16"),
    Check("dynamic batch", "batch", "fp16", _run_each_batch),
    Check("captured CUDA graph", "deform_conv", "fp16", _run_captured),
    Check("mask after the capture", "masked_conv", "fp16", _run_captured),
    Check("grouped layers", "pyramid", "fp16", _run_captured),
    Check("own offset convolution", "deform_pack", "fp16", _run_captured),
    Check("saving and loading", "masked_conv", "fp16", _run_elsewhere),
)


def checks_for(backend: Backend) -> list[Check]:
    every = [Check(operator.name, operator.name, name) for operator in OPERATORS for name in PRECISIONS] + [*_GRAPHS]
    return [check for check in every if backend.is_rtx or PRECISIONS[check.precision].first_tensorrt <= backend.major]


@dataclass(frozen=True)
class Outcome:
    name: str
    precision: str
    status: str  # "passed", "built" where there is no GPU, or "failed".
    seconds: float
    error: float | None = None
    detail: str = ""


def judge(check: Check, error: float, seconds: float) -> Outcome:
    tolerance = TOLERANCES[check.precision]
    if error <= tolerance:
        return Outcome(check.name, check.precision, "passed", seconds, error)
    if np.isinf(error):
        return Outcome(check.name, check.precision, "failed", seconds, None, "a shape or an integer is wrong, or a NaN")
    return Outcome(check.name, check.precision, "failed", seconds, error, f"the error is above {tolerance:g}")


def run_checks(backend: Backend, checks: list[Check]) -> Iterator[Outcome]:
    scratch = scratch_folder()
    backend.builders.keep_for(scratch)
    with scratch as folder:
        engine, cache = folder / "check.engine", folder / "timing.cache"
        for check in checks:
            start, arrays = time.monotonic(), dict(np.load(CASES / f"{check.case}.npz"))
            shapes = None
            if check.run is _run_each_batch:
                sizes = {name: array.shape[1:] for name, array in arrays.items() if name.startswith("in_")}
                shapes = {name: [(batch, *rest) for batch in (1, 2, 3)] for name, rest in sizes.items()}
            try:
                model = CASES / f"{check.case}.onnx"
                trtconv.build(model, engine, check.precision, shapes, conv3d="keep", timing_cache=cache, progress=False)
                if cuda.has_gpu():
                    yield judge(check, check.run(engine, arrays), time.monotonic() - start)
                else:
                    yield Outcome(check.name, check.precision, "built", time.monotonic() - start)
            except Error as error:
                yield Outcome(check.name, check.precision, "failed", time.monotonic() - start, None, str(error))
