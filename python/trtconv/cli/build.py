"""`trtconv build`."""

from pathlib import Path
from typing import Annotated

import typer

from trtconv.cli import options


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: options.Output,
    precision: options.Precision = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    keep_fp32: options.KeepFp32 = None,
    keep_float: options.KeepFloat = None,
    timing_cache: options.TimingCache = None,
    plugin_libs: options.PluginLibs = None,
    conv3d: options.Conv3d = "auto",
    capacity: options.Capacity = None,
    fp16_io: options.Fp16Io = False,
    workspace: options.Workspace = None,
    optimization_level: options.OptimizationLevel = None,
    version_compatible: options.VersionCompatible = False,
    hardware_compatibility: options.HardwareCompatibility = None,
    check: Annotated[
        bool, typer.Option(help="With a GPU, run the engine on --inputs or on the export's example before writing it.")
    ] = True,
    inputs: options.InputFiles = None,
    loader: options.Loader = None,
    expected: options.Expected = None,
) -> None:
    """Build a TensorRT engine. The default precision is fp32."""
    from trtconv.builder import Checking, write_engine
    from trtconv.building.builder_settings import BuilderSettings
    from trtconv.graph.pipeline import Settings

    shapes = options.profiles(min_shapes, opt_shapes, max_shapes)
    builder = BuilderSettings(workspace, optimization_level, version_compatible, hardware_compatibility)
    checking = Checking(check, options.optional_inputs(inputs, loader), expected or None)
    rows = options.capacities(model, capacity, checking.inputs)
    for layer, count in (rows or {}).items():
        print(f"Capacity of {layer or 'each layer that may add rows'}: {count} rows", flush=True)
    settings = Settings(precision, keep_fp32 or (), keep_float or (), conv3d, rows, fp16_io=fp16_io)
    report = write_engine(
        model, output, settings, shapes, builder, checking, timing_cache, plugin_libs or (), progress=True
    )
    print(f"Wrote {output}", report.summary, sep="\n")
