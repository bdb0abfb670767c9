"""Whole engines beside their twins. They are built side by side, and then timed one at a time."""

import dataclasses
import json
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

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

FOLDER = Path("build/benchmarks")


def _resnet50(deformable: bool) -> Sample:
    """With DCNv2 in its last three stages."""
    torch.manual_seed(0)
    model = torchvision.models.resnet50()
    for block in (*model.layer2, *model.layer3, *model.layer4) if deformable else ():
        block.conv2 = centernet.DCNv2(block.conv2.in_channels, block.conv2.out_channels, block.conv2.stride[0])
    backbone = centernet.randomised(torch.nn.Sequential(*list(model.children())[:-2]))
    return Sample("resnet50-dcn" if deformable else "resnet50-plain", backbone, {"image": torch.randn(1, 3, 800, 1344)})


def _native(sample: Sample) -> Sample:
    return dataclasses.replace(sample, name=f"{sample.name}-native", build_options=("--conv3d", "native"))


# Each model, its twin, and whether it is a sample, which is built in FP32 too.
MODELS: dict[str, tuple[Callable[[], Sample], Callable[[], Sample] | None, bool]] = {
    "mednext": (medical3d.mednext, lambda: medical3d.on_tensorrt_alone(medical3d.mednext()), True),
    "resnet50-dcn": (lambda: _resnet50(True), lambda: _resnet50(False), False),
    "dynunet": (medical3d.dynunet, lambda: _native(medical3d.dynunet()), False),
    "r3d18": (medical3d.r3d18, lambda: _native(medical3d.r3d18()), False),
    "centernet": (centernet.sample, lambda: centernet.sample(deformable=False), True),
    "ceasc": (ceasc.sample, ceasc.dense_twin, True),
    "centerpoint": (centerpoint.sample, None, True),
    "flexconv": (lambda: flexconv.sample()[0], None, True),
}


def _build(name: str, role: str) -> tuple[Path, float]:
    """The engine, and its error against PyTorch in FP32."""
    torch.set_num_threads(2)
    make, precision = MODELS[name][role == "twin"], "fp32" if role == "fp32" else "fp16"
    assert callable(make)
    sample = make()
    engine = sample.build(sample.export(FOLDER / role), precision)
    save_arrays(engine.with_suffix(".npz"), {key: tensor.numpy() for key, tensor in sample.inputs.items()})
    if role == "twin":
        return engine, 0.0
    found = engines.run(engine, sample.inputs)
    torch.backends.cudnn.allow_tf32 = False
    sample.model.cuda()
    return engine, sample.error(found, {key: tensor.cuda() for key, tensor in sample.inputs.items()})


def whole_models(*names: str) -> Rows:
    jobs = [
        (name, role)
        for name in names or MODELS
        for role, wanted in zip(("ours", "twin", "fp32"), MODELS[name], strict=True)
        if wanted
    ]
    with ProcessPoolExecutor(min(len(jobs), os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        built = dict(zip(jobs, pool.map(_build, *zip(*jobs, strict=True)), strict=True))
    command = [engines.engine_python(), "-m", "benchmarks.engine_times", *(str(engine) for engine, _ in built.values())]
    tensorrt, times = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    rows: dict[str, Row] = {}
    for ((name, role), (_, error)), time in zip(built.items(), times, strict=True):
        rows.setdefault(name, {"name": name, "tensorrt": tensorrt, "tolerance": TOLERANCES["fp16"]})[role] = time
        if role != "twin":
            rows[name]["error" if role == "ours" else "fp32_error"] = error
    yield from rows.values()
