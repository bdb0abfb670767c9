"""`trtconv convert`."""

from pathlib import Path
from typing import Annotated

import typer

from trtconv.cli import options


def convert(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: options.Output,
    precision: options.Precision = None,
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
) -> None:
    """Rewrite other tools' ONNX nodes as ours. With --precision, write the file that trtexec builds from."""
    from trtconv.converter import convert_model
    from trtconv.graph import summary
    from trtconv.graph.rows import capacities

    written = convert_model(
        model,
        output,
        precision,
        keep_fp32 or (),
        conv3d,
        options.capacities(model, capacity),
        outputs or (),
        standard,
        tensorrt8,
        keep_float or (),
    )
    lines = [] if standard else [*summary.changes(written), *capacities.listed(written), *summary.obstacles(written)]
    print(*lines, f"Wrote {output}", sep="\n")
