"""The options that several commands have."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from trtconv.signature import Profile

Runnable = Annotated[Path, typer.Argument(help="An engine, or an ONNX file, which runs on the CPU.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write the result.")]
Precision = Annotated[str | None, typer.Option(metavar="fp32|tf32|fp16|bf16", help="The engine's arithmetic.")]
KeepFp32 = Annotated[
    list[str] | None, typer.Option("--keep-fp32", metavar="NAME...", help="Layers or modules that stay in FP32.")
]
PluginLibs = Annotated[
    list[Path] | None, typer.Option("--plugin-lib", help="Another plugin library to load. May be repeated.")
]
TimingCache = Annotated[
    Path | None, typer.Option(help="A file that keeps TensorRT's timings, so that later builds are quicker.")
]
Conv3d = Annotated[
    str, typer.Option("--conv3d", metavar="auto|plugin|native|keep", help="Which 3D convolutions are plugins.")
]
Capacity = Annotated[
    int | None,
    typer.Option(help="The most rows that a strided sparse layer may give. The default is twice the input's."),
]
MaxBatch = Annotated[
    int, typer.Option(min=1, help="Says that the first axis is a batch, and joins requests up to so many rows.")
]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the result to this JSON file.")]
_SHAPES = "NAME:1x3x256x256,..."
MinShapes = Annotated[
    list[str] | None, typer.Option("--min-shapes", "--minShapes", metavar=_SHAPES, help="The smallest inputs.")
]
OptShapes = Annotated[
    list[str] | None, typer.Option("--opt-shapes", "--optShapes", "--shapes", metavar=_SHAPES, help="The usual inputs.")
]
MaxShapes = Annotated[
    list[str] | None, typer.Option("--max-shapes", "--maxShapes", metavar=_SHAPES, help="The largest inputs.")
]


def profiles(smallest: list[str] | None, usual: list[str] | None, largest: list[str] | None) -> dict[str, "Profile"]:
    from trtconv.profiles import join_profiles, parse_shapes

    return join_profiles(*(parse_shapes(texts or ()) for texts in (smallest, usual, largest)))
