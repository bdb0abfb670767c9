"""`trtconv build`."""

from pathlib import Path
from typing import Annotated

import typer

import trtconv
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
) -> None:
    """Build a TensorRT engine. The default precision is fp32."""
    shapes = options.profiles(min_shapes, opt_shapes, max_shapes)
    trtconv.build(
        model,
        output,
        precision,
        shapes,
        keep_fp32=keep_fp32 or (),
        keep_float=keep_float or (),
        conv3d=conv3d,
        capacity=options.capacities(model, capacity),
        timing_cache=timing_cache,
        plugin_libs=plugin_libs or (),
    )
    print(f"Wrote {output}")
