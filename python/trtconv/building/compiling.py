"""A converted model to a serialised engine: the passes for this TensorRT, and then its builder."""

import sys
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from trtconv.building.backend import Backend
from trtconv.building.builder_settings import DEFAULTS, BuilderSettings
from trtconv.building.kernel_choice import choose_kernels
from trtconv.building.plan import build_plan
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv.files import PathLike
from trtconv.graph import nodes, pipeline
from trtconv.graph.pipeline import Settings
from trtconv.independence import mark
from trtconv.precisions import PRECISIONS, float_precision


def compile_model(
    backend: Backend,
    model: ir.Model,
    settings: Settings,
    timing_cache: PathLike | None = None,
    progress: bool = False,
    obstacle: str | None = None,
    builder: BuilderSettings = DEFAULTS,
) -> memoryview:
    """The serialised engine of a converted model, which is left as it is. It is marked with an obstacle to batching."""
    precision = settings.precision or nodes.precision_of(model) or "fp32"
    settings = replace(settings, precision=precision, target=backend.target)
    if backend.is_8 and (first := PRECISIONS[float_precision(precision)].first_tensorrt) > 8:
        raise Error(f"{backend.name} has no {precision.upper()}. Use fp16, or TensorRT {first} or later.")
    prepared = model.clone()
    for line in pipeline.make_for_engine(prepared, settings):
        if progress:
            print(line, file=sys.stderr)
    if cuda.has_gpu():
        choose_kernels(prepared, model, settings)

    def add_mark(network: Any) -> None:
        network.name = mark.marked(network.name, obstacle)

    return build_plan(backend, prepared, settings.each_profile, timing_cache, progress, add_mark, builder)
