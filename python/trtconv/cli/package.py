"""`trtconv package`."""

from pathlib import Path
from typing import Annotated

import typer

from trtconv import defaults
from trtconv.architectures import parse_gpu
from trtconv.cli import options


def package(
    model: Annotated[Path, typer.Argument(help="An ONNX file, from which the container builds, or an engine.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder that is new or empty.")],
    max_batch: options.MaxBatch = 1,
    image: Annotated[
        str | None,
        typer.Option(
            help="The Triton image. For an engine, the default is one that has its TensorRT.",
            show_default=defaults.TRITON_IMAGE,
        ),
    ] = None,
    gpus: Annotated[
        list[str] | None,
        typer.Option(metavar="8.6,H100,...", help="The GPUs on which it must run. The libraries are checked for them."),
    ] = None,
    precision: options.Precision = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    keep_fp32: options.KeepFp32 = None,
    keep_float: options.KeepFloat = None,
    conv3d: options.Conv3d = "auto",
    capacity: options.Capacity = None,
    fp16_io: options.Fp16Io = False,
    workspace: options.Workspace = None,
    optimization_level: options.OptimizationLevel = None,
    version_compatible: options.VersionCompatible = False,
    hardware_compatibility: options.HardwareCompatibility = None,
    plugin_libs: options.PluginLibs = None,
) -> None:
    """Write a Triton model repository with the plugins, a start script, a Dockerfile and a Kubernetes manifest."""
    from trtconv.building.builder_settings import BuilderSettings
    from trtconv.graph.pipeline import Settings
    from trtconv.packaging import repository

    shapes = options.profiles(min_shapes, opt_shapes, max_shapes)
    builder = BuilderSettings(workspace, optimization_level, version_compatible, hardware_compatibility)
    capacities = options.capacities(model, capacity)
    build = Settings(
        precision,
        tuple(keep_fp32 or ()),
        tuple(keep_float or ()),
        conv3d,
        capacities,
        fp16_io=fp16_io,
        several_profiles=tuple(shapes),
    )
    targets = {parse_gpu(word) for text in gpus or () for word in text.split(",")}
    advice = repository.write_package(model, output, build, max_batch, image, plugin_libs or (), targets, builder)
    print(f"Wrote {output}\n\n{advice}")
