"""Finds the user's function from `package.module:function`."""

import importlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtconv.errors import Error


def import_function(reference: str) -> Callable[..., Any]:
    """Looks in the working directory too, and takes `path/to/file.py:function`."""
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name:
        raise Error(f"'{reference}' must have the form package.module:function.")
    folder = Path.cwd()
    if module_name.endswith(".py"):
        folder, module_name = Path(module_name).absolute().parent, Path(module_name).stem
    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise Error(f"cannot import '{module_name}': {describe_failure(error)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        raise Error(f"the module '{module_name}' has no function '{name}'.")
    return function


def describe_failure(error: BaseException, libraries: tuple[str, ...] = ()) -> str:
    """An exception's first line, and the innermost line outside `libraries` at which it was raised."""
    skipped = ("<", str(Path(__file__).parent), str(Path(importlib.__file__).parent.parent / "importlib"), *libraries)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(skipped)]
    summary = str(error).strip().split("\n")[0][:400]
    if not isinstance(error, Error):
        summary = f"{type(error).__name__}: {summary}"
    return f"{summary}\n  at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if frames else summary
