"""`trtconv convert`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from trtconv.cli import options


def convert(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: options.Output,
    precision: options.Precision = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    keep_fp32: options.KeepFp32 = None,
    keep_float: options.KeepFloat = None,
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
    pointwise: Annotated[
        str | None,
        typer.Option(metavar="inputs-first|outputs-first", help="How a libspconv file holds 1x1x1 weights."),
    ] = None,
    domain: Annotated[
        str, typer.Option(help="The ONNX domain of our nodes. ONNX Runtime's TensorRT provider needs trt.plugins.")
    ] = "trtconv",
) -> None:
    """Rewrite other tools' ONNX nodes as ours. With --precision, write the file that trtexec builds from."""
    from trtconv.cli import summary
    from trtconv.converter import convert_model
    from trtconv.graph.lowering.quirks import ANY, TRT8
    from trtconv.graph.pipeline import Settings

    rows, target = options.capacities(model, capacity), TRT8 if tensorrt8 else ANY
    settings = Settings(precision, keep_fp32 or (), keep_float or (), conv3d, rows, pointwise=pointwise, target=target)
    shapes = options.profiles(min_shapes, opt_shapes, max_shapes)
    written = convert_model(model, output, settings, shapes, outputs or (), standard, domain)
    lines = [] if standard else [*summary.changes(written), *summary.obstacles(written)]
    if tensorrt8 and precision == "fp16":
        lines.append(f"TensorRT 8 takes types as hints. Give trtexec: {shlex.join(summary.trtexec_8_options(written))}")
    print(*lines, f"Wrote {output}", sep="\n")
