"""Whole engines. They are exported in the background, built side by side, and then timed one at a time."""

import collections
import contextlib
import json
import multiprocessing
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.models import MODELS, SUITES, TIMED, Build
from benchmarks.timing import Row, Rows
from samples import engines
from samples.demo import TOLERANCES, Sample
from trtconv.arrays import save_arrays
from trtconv.comparison.runners import Simulator
from trtconv.converter import load_converted

FOLDER = Path("build/benchmarks")


class Export(NamedTuple):
    model: Path  # Its sample lies beside it.
    engine: Path  # Its inputs and outputs lie beside it.
    arguments: list[str]  # Of `trtconv`, to build it.


def _start_worker() -> None:
    os.nice(10)  # The process that times kernels comes first.
    torch.set_num_threads(1)


def _export(build: Build) -> Export:
    sample = MODELS[build.model]()
    model = sample.export(FOLDER / build.precision)
    torch.save(sample, model.with_suffix(".pt"))
    engine, arguments = engines.build_command(model, build.precision, sample.profiles, *sample.build_options)
    save_arrays(engine.with_suffix(".npz"), {key: tensor.numpy() for key, tensor in sample.inputs.items()})
    return Export(model, engine, [*arguments, "--timing-cache", str(FOLDER / f"{build.family}.cache")])


def _simulate(export: Export) -> Path:
    inputs, path = dict(np.load(export.engine.with_suffix(".npz"))), export.engine.with_suffix(".simulated.npz")
    save_arrays(path, Simulator().run(load_converted(export.model), "fp16", (), [inputs]).outputs[0])
    return path


def _judge(export: Export, role: str, outputs: Path) -> Row:
    """The error against PyTorch in FP32."""
    sample: Sample = torch.load(export.model.with_suffix(".pt"), weights_only=False)
    found, prefix = dict(np.load(outputs)), "" if role == "ours" else f"{role}_"
    sample.model.cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        error = sample.error(found, {key: tensor.cuda() for key, tensor in sample.inputs.items()})
    return {f"{prefix}error": error} | ({f"{prefix}accuracy": sample.accuracy(found)} if sample.accuracy else {})


def _in_engine_python(module: str, *arguments: object) -> bytes:
    command = [engines.engine_python(), "-m", f"benchmarks.{module}", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def _build(exports: Mapping[Build, Export]) -> None:
    families: dict[str, list[list[str]]] = collections.defaultdict(list)
    alone: list[list[str]] = []
    for build, export in exports.items():
        (alone if build.model in TIMED else families[build.family]).append(export.arguments)
    for queues in ([*families.values()], [alone]):
        if any(queues):
            _in_engine_python("engine_builds", *map(json.dumps, queues))


def _measure(rows: list[dict[str, Build]], pool: Executor, pending: Mapping[Build, Future[Export]]) -> Rows:
    exports = {build: pending[build].result() for row in rows for build in row.values()}
    simulations = {row["ours"]: pool.submit(_simulate, exports[row["fp32"]]) for row in rows if "fp32" in row}
    _build(exports)
    tensorrt, times = json.loads(_in_engine_python("engine_times", *(export.engine for export in exports.values())))
    microseconds = dict(zip(exports, times, strict=True))
    for row in rows:
        result: Row = {"name": row["ours"].model, "tensorrt": tensorrt}
        for role, build in row.items():
            result[role] = microseconds[build]
            result |= _judge(exports[build], role, exports[build].engine.with_suffix(".out.npz"))
        if "fp32" in row:
            result |= _judge(exports[row["fp32"]], "simulated", simulations[row["ours"]].result())
        yield result | {"tolerance": TOLERANCES["fp16"], "fp32_tolerance": TOLERANCES["fp32"]}


@contextlib.contextmanager
def suites(names: Iterable[str]) -> Iterator[dict[str, Callable[[], Rows]]]:
    """Starts their exports, which use no GPU, so that other suites can run meanwhile."""
    chosen = {name: SUITES[name] for name in names}
    builds = dict.fromkeys(build for rows in chosen.values() for row in rows for build in row.values())
    pool = ProcessPoolExecutor(min(10, os.cpu_count() or 1), multiprocessing.get_context("spawn"), _start_worker)
    try:
        pending = {build: pool.submit(_export, build) for build in builds}
        yield {name: partial(_measure, rows, pool, pending) for name, rows in chosen.items()}
    finally:
        pool.shutdown(cancel_futures=True)
