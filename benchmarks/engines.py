"""Whole engines. They are exported and built side by side, and then timed one at a time."""

import collections
import json
import multiprocessing
import os
import subprocess
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import trtconv
from benchmarks.models import MODELS, SUITES, TIMED, Build
from benchmarks.timing import Row, Rows, queued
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

    def sample(self) -> Sample:
        loaded: Sample = torch.load(self.model.with_suffix(".pt"), weights_only=False)
        return loaded


def _export(build: Build) -> Export:
    sample = MODELS[build.model]()
    model = sample.export(FOLDER / build.precision, check=False)  # The engine is judged, which is quicker.
    if build.precision == "int8":
        floats = model.rename(model.with_suffix(".floats.onnx"))
        trtconv.quantize(floats, {key: tensor.numpy() for key, tensor in sample.inputs.items()}, model, cpu=True)
    torch.save(sample, model.with_suffix(".pt"))
    engine, arguments = engines.build_command(model, build.precision, sample.profiles, *sample.build_options)
    save_arrays(engine.with_suffix(".npz"), {key: tensor.numpy() for key, tensor in sample.inputs.items()})
    return Export(model, engine, [*arguments, "--timing-cache", str(FOLDER / f"{build.family}.cache")])


def _simulate(export: Export, precision: str) -> Path:
    inputs, path = dict(np.load(export.engine.with_suffix(".npz"))), export.engine.with_suffix(".simulated.npz")
    save_arrays(path, Simulator().run(load_converted(export.model), precision, (), inputs))
    return path


def _judge(export: Export, role: str, outputs: Path) -> Row:
    """The error against PyTorch in FP32."""
    sample, found, prefix = export.sample(), dict(np.load(outputs)), "" if role == "ours" else f"{role}_"
    sample.model.cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        error = sample.error(found, {key: tensor.cuda() for key, tensor in sample.inputs.items()})
    return {f"{prefix}error": error} | ({f"{prefix}accuracy": sample.accuracy(found)} if sample.accuracy else {})


@torch.no_grad()
def _in_pytorch(sample: Sample) -> float:
    """In FP16, in the faster of the two layouts. A point cloud's coordinates need FP32, so that gets autocast."""
    is_dense = all(tensor.dim() > 3 for tensor in sample.inputs.values())
    dtype = torch.float16 if is_dense else None
    model, inputs = sample.model.to("cuda", dtype), [tensor.to("cuda", dtype) for tensor in sample.inputs.values()]
    times = []
    with torch.autocast("cuda", torch.float16, enabled=not is_dense):
        for channels_last in (False, True)[: 1 + is_dense]:
            for weight in model.parameters():
                if channels_last and weight.dim() > 3:
                    weight.data = weight.movedim(1, -1).contiguous().movedim(-1, 1)
            model(*inputs)
            times.append(queued(partial(model, *inputs), wait_cycles=60_000_000))
    return min(times)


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


def measure(suite: str) -> Rows:
    rows = SUITES[suite]
    builds = [build for row in rows for build in row.builds.values()]
    workers = min(len(builds), os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        exports = dict(zip(builds, pool.map(_export, builds), strict=True))
        simulations = {
            row: pool.submit(_simulate, exports[build], "int8" if row.int8 else "fp16")
            for row in rows
            if (build := row.int8 or row.fp32)
        }
        _build(exports)
    tensorrt, reports = json.loads(_in_engine_python("engine_times", *(export.engine for export in exports.values())))
    measured = dict(zip(exports, reports, strict=True))
    for row in rows:
        result: Row = {"name": row.ours.model, "tensorrt": tensorrt, **measured[row.ours]["profile"]}
        for role, build in row.builds.items():
            result[role] = measured[build]["microseconds"]
            result |= _judge(exports[build], role, exports[build].engine.with_suffix(".out.npz"))
        if simulated := row.int8 or row.fp32:
            result |= _judge(exports[simulated], "simulated", simulations[row].result())
        if row.int8:  # It is right if it costs what its pairs do.
            result |= dict.fromkeys(("int8_tolerance", "simulated_tolerance"), 1.25 * result["simulated_error"])
        if row.pytorch:
            result["pytorch"] = _in_pytorch(exports[row.ours].sample())
        yield result | {"tolerance": TOLERANCES["fp16"], "fp32_tolerance": TOLERANCES["fp32"]}
