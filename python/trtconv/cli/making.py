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
    conv3d: options.Conv3d = "auto",
    follow_example: Annotated[
        bool,
        typer.Option("--follow-example", help="Where Python branches on a tensor's value, take the example's branch."),
    ] = False,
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
    axes = dict(map(_dynamic_axes, dynamic)) if dynamic else None
    exporter.export(*made, output, dynamic_shapes=axes, conv3d=conv3d, follow_example=follow_example)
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
    conv3d: options.Conv3d = "auto",
    capacity: options.Capacity = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--outputs", metavar="NAME...", help="Tensors or layers at which to end the graph."),
    ] = None,
    standard: Annotated[
        bool, typer.Option("--standard", help="Go the other way, and write our nodes as standard ONNX.")
    ] = False,
) -> None:
    """Rewrite other tools' ONNX nodes as ours. With --precision, write the file that trtexec builds from."""
    trtconv.convert(
        model,
        output,
        precision=precision,
        keep_fp32=keep_fp32 or (),
        conv3d=conv3d,
        capacity=capacity,
        outputs=outputs or (),
        standard=standard,
        tensorrt8=tensorrt8,
    )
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
        conv3d=conv3d,
        capacity=capacity,
        timing_cache=timing_cache,
        plugin_libs=plugin_libs or (),
    )
    print(f"Wrote {output}")
