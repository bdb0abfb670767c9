"""Whole engines beside their twins. They are built side by side, and then timed one at a time."""

import collections
import dataclasses
import json
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torchvision

from benchmarks.timing import Row, Rows
from samples import engines
from samples.ceasc import model as ceasc
from samples.centernet import model as centernet
from samples.centerpoint import model as centerpoint
from samples.demo import TOLERANCES, Sample
from samples.flexconv import model as flexconv
from samples.medical3d import model as medical3d
from trtconv.arrays import save_arrays
from trtconv.comparison.runners import Simulator
from trtconv.converter import load_converted

FOLDER = Path("build/benchmarks")
ROLES = ("ours", "twin", "fp32")
# Their builds time 3D layers both ways, and so need the GPU to themselves.
TIMED = ("mednext", "dynunet", "r3d18")


def _resnet50(deformable: bool) -> Sample:
    """With DCNv2 in its last three stages."""
    torch.manual_seed(0)
    model = torchvision.models.resnet50()
    for block in (*model.layer2, *model.layer3, *model.layer4) if deformable else ():
        block.conv2 = centernet.DCNv2(block.conv2.in_channels, block.conv2.out_channels, block.conv2.stride[0])
    backbone = centernet.randomised(torch.nn.Sequential(*list(model.children())[:-2]))
    return Sample("resnet50-dcn" if deformable else "resnet50-plain", backbone, {"image": torch.randn(1, 3, 800, 1344)})


def _routed(sample: Sample, mode: str) -> Sample:
    return dataclasses.replace(sample, name=f"{sample.name}-{mode}", build_options=("--conv3d", mode))


# Each model, its twin, and whether it is a sample, which is also built in FP32 and simulated.
MODELS: dict[str, tuple[Callable[[], Sample], Callable[[], Sample] | None, bool]] = {
    "mednext": (medical3d.mednext, lambda: medical3d.on_tensorrt_alone(medical3d.mednext()), False),
    "mednext-plugin": (lambda: _routed(medical3d.mednext(), "plugin"), None, True),
    "resnet50-dcn": (lambda: _resnet50(True), lambda: _resnet50(False), False),
    "dynunet": (medical3d.dynunet, lambda: _routed(medical3d.dynunet(), "native"), False),
    "r3d18": (medical3d.r3d18, lambda: _routed(medical3d.r3d18(), "native"), False),
    "centernet": (centernet.sample, lambda: centernet.sample(deformable=False), True),
    "ceasc": (ceasc.sample, ceasc.dense_twin, True),
    "centerpoint": (centerpoint.sample, None, True),
    "flexconv": (flexconv.sample, None, True),
}


def _sample(name: str, role: str) -> Sample:
    torch.set_num_threads(2)
    make = MODELS[name][role == "twin"]
    assert callable(make)
    return make()


def _prepare(name: str, role: str) -> tuple[Path, list[str]]:
    """Exports the model, and stores its inputs beside where the engine will be.

    A model's roles share their timings, so the layers that they have in common get the same tactics.
    """
    sample = _sample(name, role)
    model, precision = sample.export(FOLDER / role), "fp32" if role == "fp32" else "fp16"
    engine, arguments = engines.build_command(model, precision, sample.profiles, *sample.build_options)
    save_arrays(engine.with_suffix(".npz"), {key: tensor.numpy() for key, tensor in sample.inputs.items()})
    return engine, [*arguments, "--timing-cache", str(FOLDER / f"{name}.cache")]


def _simulate(engine: Path, model: Path) -> Path:
    torch.set_num_threads(2)
    (found,) = Simulator().run(load_converted(model), "fp16", (), [dict(np.load(engine.with_suffix(".npz")))]).outputs
    save_arrays(engine.with_suffix(".simulated.npz"), found)
    return engine.with_suffix(".simulated.npz")


def _judge(name: str, outputs: dict[str, Path]) -> Row:
    """Each role's error against PyTorch in FP32. The roles share one model."""
    sample, row = _sample(name, next(iter(outputs))), {}
    torch.backends.cudnn.allow_tf32 = False
    sample.model.cuda()
    for role, path in outputs.items():
        found, prefix = dict(np.load(path)), "" if role == "ours" else f"{role}_"
        row[f"{prefix}error"] = sample.error(found, {key: tensor.cuda() for key, tensor in sample.inputs.items()})
        if sample.accuracy:
            row[f"{prefix}accuracy"] = sample.accuracy(found)
    return row


def _in_engine_python(module: str, *arguments: object) -> bytes:
    command = [engines.engine_python(), "-m", f"benchmarks.{module}", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def _build(commands: dict[tuple[str, str], list[str]]) -> None:
    timed = [commands[name, "ours"] for name in TIMED]
    queues = [
        [command for (model, _), command in commands.items() if model == name and command not in timed]
        for name in MODELS
    ]
    for batch in (queues, [timed]):
        _in_engine_python("engine_builds", *map(json.dumps, batch))


def whole_models() -> Rows:
    jobs = [(name, role) for name in MODELS for role, wanted in zip(ROLES, MODELS[name], strict=True) if wanted]
    with ProcessPoolExecutor(min(len(jobs), os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        builds = dict(zip(jobs, pool.map(_prepare, *zip(*jobs, strict=True)), strict=True))
        simulations = {
            name: pool.submit(_simulate, engine, Path(arguments[1]))
            for (name, role), (engine, arguments) in builds.items()
            if role == "fp32"
        }
        _build({job: arguments for job, (_, arguments) in builds.items()})
        tensorrt, times = json.loads(_in_engine_python("engine_times", *(engine for engine, _ in builds.values())))

        rows: dict[str, Row] = {name: {"name": name, "tensorrt": tensorrt} for name in MODELS}
        outputs: dict[tuple[str, bool], dict[str, Path]] = collections.defaultdict(dict)
        for ((name, role), (engine, _)), time in zip(builds.items(), times, strict=True):
            rows[name][role], outputs[name, role == "twin"][role] = time, engine.with_suffix(".out.npz")
        for name, simulation in simulations.items():
            outputs[name, False]["simulated"] = simulation.result()
        names = [name for name, _ in outputs]
        for name, errors in zip(names, pool.map(_judge, names, outputs.values()), strict=True):
            rows[name] |= errors | {"tolerance": TOLERANCES["fp16"], "fp32_tolerance": TOLERANCES["fp32"]}
    yield from rows.values()
