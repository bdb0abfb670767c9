"""The commands that make a file from a model: export, convert and build."""

from pathlib import Path
from typing import Annotated

import typer

import trtconv
from trtconv.cli import options
from trtconv.errors import Error, import_extra
from trtconv.files import check_writable
from trtconv.importing import describe_failure, import_function


def export(
    factory: Annotated[
        str, typer.Argument(metavar="MODULE:FACTORY", help="A function that returns (model, example inputs).")
    ],
    output: options.Output,
    dynamic: Annotated[
        list[str] | None, typer.Option(metavar="NAME:0,2,3", help="An input's dynamic axes. May be repeated.")
    ] = None,
) -> None:
    """Export a PyTorch model to ONNX with our nodes."""
    check_writable(output)
    exporter = import_extra("trtconv_torch", "torch", "exporting a PyTorch model")
    function = import_function(factory)
    try:
        made = function()
    except Exception as error:
        raise Error(f"{factory} failed: {describe_failure(error)}") from None
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise Error(f"{factory} must return (model, tuple of example inputs), but returned a {type(made).__name__}.")
    exporter.export(*made, output, dynamic_shapes=dict(map(_dynamic_axes, dynamic)) if dynamic else None)
    print(f"Wrote {output}")


def _dynamic_axes(text: str) -> tuple[str, list[int]]:
    name, _, axes = text.rpartition(":")
    try:
        return name.strip(), [int(axis) for axis in axes.split(",")]
    except ValueError:
        raise Error(f"cannot read --dynamic {text!r}. Write it as name:0,2,3.") from None


def convert(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: options.Output,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    tensorrt8: Annotated[bool, typer.Option("--tensorrt8", help="Also rewrite what TensorRT 8 cannot parse.")] = False,
) -> None:
    """Rewrite other tools' ONNX nodes as ours. With --precision, write the file that trtexec builds from."""
    trtconv.convert(model, output, precision=precision, keep_fp32=keep_fp32 or (), tensorrt8=tensorrt8)
    print(f"Wrote {output}")


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: options.Output,
    precision: options.Precision = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    keep_fp32: options.KeepFp32 = None,
    timing_cache: options.TimingCache = None,
    plugin_libs: options.PluginLibs = None,
) -> None:
    """Build a TensorRT engine. The default precision is fp32."""
    shapes = options.profiles(min_shapes, opt_shapes, max_shapes)
    trtconv.build(
        model,
        output,
        precision,
        shapes,
        keep_fp32=keep_fp32 or (),
        timing_cache=timing_cache,
        plugin_libs=plugin_libs or (),
    )
    print(f"Wrote {output}")
