"""The `trtconv` command."""

import os
import sys
import threading
import warnings
from typing import Annotated, Any, NoReturn

import typer

import trtconv
from trtconv.cli import looking, making, running

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (making.export, making.convert, making.build, running.run, running.bench, looking.inspect):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trtconv {trtconv.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """TensorRT engines for models with deformable, sparse-mask, 3D and point-cloud convolutions."""


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _leave(status: Any) -> NoReturn:
    if any(thread.name == "trtconv-build" for thread in threading.enumerate()):
        sys.stderr.flush()
        os._exit(status)  # TensorRT crashes if its library is unloaded under a build that could not be cancelled.
    sys.exit(status)


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        app(prog_name="trtconv")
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
