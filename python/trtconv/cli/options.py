"""The options that several commands have."""

import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtconv.errors import Error
from trtconv.files import note_input
from trtconv.precisions import ENGINE_PRECISIONS

if TYPE_CHECKING:
    from trtconv.inputs import Sources
    from trtconv.signature import Profile


def _noted(paths: list[Path] | None) -> list[Path] | None:
    for path in paths or ():
        note_input(path)
    return paths


Runnable = Annotated[Path, typer.Argument(help="An engine, or an ONNX file, which runs on the CPU.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write the result.")]
Precision = Annotated[str | None, typer.Option(metavar="|".join(ENGINE_PRECISIONS), help="The engine's arithmetic.")]
KeepFp32 = Annotated[
    list[str] | None, typer.Option("--keep-fp32", metavar="NAME...", help="Layers or modules that stay in FP32.")
]
KeepFloat = Annotated[
    list[str] | None, typer.Option("--keep-float", metavar="NAME...", help="Layers or modules that stay out of INT8.")
]
InputFiles = Annotated[
    list[Path] | None,
    typer.Option("--inputs", metavar="FILE...", help="Files (.npz) with an array for each input, or folders of them."),
]
Loader = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="Instead of --inputs, a function that yields dicts of arrays."),
]
Sequence = Annotated[
    bool, typer.Option("--sequence", help="Each array's first axis is time. The model's state is carried along it.")
]
Expected = Annotated[
    list[Path] | None,
    typer.Option("--expected", metavar="FILE...", help="For each of the inputs, the outputs saved from PyTorch."),
]
PluginLibs = Annotated[
    list[Path] | None,
    typer.Option("--plugin-lib", metavar="FILE", callback=_noted, help="Another plugin library. May be repeated."),
]
TimingCache = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="A file that keeps TensorRT's timings, so that later builds are quicker. /dev/null keeps none.",
        show_default="in ~/.cache/trtconv",
    ),
]
Fp16Io = Annotated[bool, typer.Option("--fp16-io", help="Take and give FP16 where the layers are in FP16.")]
Workspace = Annotated[
    str | None, typer.Option(metavar="512M|2G|...", help="The most scratch memory that a layer may use.")
]
OptimizationLevel = Annotated[
    int | None, typer.Option(metavar="0..5", help="From the quickest build to the longest search for tactics.")
]
VersionCompatible = Annotated[
    bool, typer.Option("--version-compatible", help="Let later TensorRTs run the engine, if it has no plugins.")
]
HardwareCompatibility = Annotated[
    str | None, typer.Option(metavar="ampere-plus|same-compute-capability", help="Let other GPUs run the engine.")
]
Conv3d = Annotated[
    str, typer.Option("--conv3d", metavar="auto|plugin|native|keep", help="Which 3D convolutions are plugins.")
]
Capacity = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROWS|LAYER=ROWS|FRAMES|+MARGIN%,...",
        help="The most rows that strided sparse layers may give: all, one, or what sample frames need plus a margin. "
        "Frames are .npz files, a folder or module:function. A margin alone takes the command's own inputs.",
    ),
]
MaxBatch = Annotated[
    int, typer.Option(min=1, help="Joins requests along the first axis, up to so many rows, if those are independent.")
]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the result to this JSON file.")]
_SHAPES = "NAME:1x3x256x256,..."
MinShapes = Annotated[
    list[str] | None, typer.Option("--min-shapes", "--minShapes", metavar=_SHAPES, help="The smallest inputs.")
]
OptShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--opt-shapes",
        "--optShapes",
        "--shapes",
        metavar=_SHAPES,
        help="The usual inputs. Repeat the three options for more profiles.",
    ),
]
MaxShapes = Annotated[
    list[str] | None, typer.Option("--max-shapes", "--maxShapes", metavar=_SHAPES, help="The largest inputs.")
]


def profiles(*texts: list[str] | None) -> list[dict[str, "Profile"]]:
    """Of --min-shapes, --opt-shapes and --max-shapes. Without them there is none."""
    from trtconv.profiles import parse_profiles

    return parse_profiles(*(each or () for each in texts)) if any(texts) else []


def optional_inputs(files: list[Path] | None, loader: str | None) -> "Sources | None":
    from trtconv import inputs

    if files and loader:
        raise Error("give either --inputs or --loader, not both.")
    return inputs.Loader(loader) if loader else files or None


def required_inputs(files: list[Path] | None, loader: str | None) -> "Sources":
    if (sources := optional_inputs(files, loader)) is None:
        raise Error("there are no inputs. Give .npz files or a folder with --inputs, or --loader module:function.")
    return sources


def capacities(model: Path, texts: list[str] | None, inputs: "Sources | None" = None) -> dict[str, int] | None:
    """What --capacity says. A number that is given goes before a measured one. `inputs` are the command's own."""
    from trtconv.inputs import Loader

    named: dict[str, int] = {}
    frames: list[Any] = []
    margin = {}
    for word in (word.strip() for text in texts or () for word in text.split(",")):
        if found := re.fullmatch(r"\+(\d+\.?\d*)%", word):
            margin["margin"] = float(found[1]) / 100
        elif found := re.fullmatch(r"(?:(.+)=)?(-?\d+)", word):
            named[found[1] or ""] = int(found[2])
        elif word.endswith(".npz") or (word and Path(word).is_dir()):
            frames.append([word])
            note_input(word)
        elif re.fullmatch(r".+:[^\W\d]\w*", word):
            frames.append(Loader(word))
        else:
            raise Error(
                f"--capacity has '{word}', but takes ROWS, LAYER=ROWS, FRAME.npz, a folder, module:function or a "
                "margin such as +25%."
            )
    if margin and not frames and inputs is not None:
        frames = [inputs]
    if (margin and not frames) or (frames and "" in named):
        raise Error("--capacity takes either one number for all layers, or sample frames with an optional margin.")
    if not frames:
        return named or None
    from trtconv.graph.rows.capacities import is_within
    from trtconv.sampled_capacity import measure_capacity

    measured = measure_capacity(model, itertools.chain(*frames), **margin)
    return {
        layer: rows for layer, rows in measured.items() if not any(is_within(layer, name) for name in named)
    } | named
