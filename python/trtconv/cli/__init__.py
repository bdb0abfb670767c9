"""The `trtconv` command. Each command imports what is heavy only when it runs, so that `--help` is quick."""

import logging
import os
import sys
import threading
import warnings
from typing import Annotated, Any, NoReturn

import typer

import trtconv
from trtconv.cli import bench, build, compare, convert, doctor, export, inspect, package, quantize, run, serve
from trtconv.files import sparing_inputs

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command, purpose in (
    (export.export, "Export a PyTorch model to ONNX."),
    (convert.convert, "Rewrite other tools' ONNX nodes for trtconv's plugins."),
    (quantize.quantize, "Calibrate an ONNX file for INT8."),
    (build.build, "Build a TensorRT engine from an ONNX file."),
    (run.run, "Run an engine, or an ONNX file on the CPU."),
    (compare.compare, "Show what a precision costs, and which layer is at fault."),
    (bench.bench, "Time an engine and its layers."),
    (inspect.inspect, "Show a model's inputs, outputs and plugins."),
    (doctor.doctor, "Check the driver, the GPU, TensorRT and trtconv."),
    (package.package, "Write a Triton model repository with a Dockerfile."),
    (serve.serve, "Serve a model over HTTP."),
):
    app.command(short_help=purpose)(command)
_LISTS = ("--keep-fp32", "--keep-float", "--outputs", "--inputs", "--expected")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trtconv {trtconv.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """TensorRT engines for models with deformable, sparse-mask, 3D and point-cloud convolutions."""
    context.with_resource(sparing_inputs())


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _leave(status: Any) -> NoReturn:
    if any(thread.name == "trtconv-build" for thread in threading.enumerate()):
        sys.stderr.flush()
        os._exit(status)  # TensorRT crashes if its library is unloaded under a build that could not be cancelled.
    sys.exit(status)


def _spread_lists(arguments: list[str]) -> list[str]:
    """Turns `--keep-fp32 a b` into `--keep-fp32 a --keep-fp32 b`. A model's file ends the list."""
    spread: list[str] = []
    option, any_name = None, arguments[:1] in (["run"], ["bench"])  # An engine may be called anything.
    for argument in arguments:
        if argument.startswith("-") or argument.lower().endswith((".onnx", ".engine")):
            option = argument if argument in _LISTS else None
        elif option and spread[-1] != option and (not any_name or argument.lower().endswith((".npz", ".npy"))):
            spread.append(option)
        spread.append(argument)
    return spread


def main() -> None:
    for library in ("onnx_ir", "onnxscript"):  # They log tracebacks of faults that we go on to name.
        logging.getLogger(library).addHandler(logging.NullHandler())
    warnings.showwarning = _show_warning
    try:
        app(_spread_lists(sys.argv[1:]), prog_name="trtconv")
    except trtconv.Error as error:
        print(f"error: {error}", file=sys.stderr)
        _leave(2)
    except MemoryError:
        print("error: the machine ran out of memory.", file=sys.stderr)
        _leave(2)
    except SystemExit as stop:
        if stop.code == 130:
            print("Interrupted. No file was changed.", file=sys.stderr)
        _leave(stop.code)
