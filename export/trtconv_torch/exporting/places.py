"""Finds the line and the layer of the user's model that something in PyTorch came from."""

import functools
import linecache
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeVar

import onnxscript
import sympy
import torch
from torch import fx

import trtconv
from trtconv_torch.internals import tracing
from trtconv_torch.internals.hooks import Hook, hooked

_HOMES = [Path(module.__file__ or "").parent for module in (torch, sympy, onnxscript, trtconv)]
# PyTorch runs the code that it writes under such names. Typed code, as in `<stdin>`, is the user's.
_LIBRARIES = (
    "<eval_with_key>",
    "<lambda>",
    "<built-in>",
    *(f"{home}/" for home in (*_HOMES, Path(__file__).parents[1])),
)
_STANDARD = sysconfig.get_path("stdlib")

_callers: set[CodeType] = set()  # Of the user's model. Frames further out are not the model's.
_Function = TypeVar("_Function", bound=Callable[..., Any])

ROOT = "model."  # FlatModel's name for the user's model.
IN_ERROR = "trtconv_place"  # The attribute of an error whose place was noted while its frames were whole.
Stack = Iterable[tuple[FrameType, int]]  # Frames and their lines, the innermost first.


@dataclass(frozen=True)
class Place:
    file: str = ""
    line: int = 0
    layer: str = ""

    def brief(self) -> str:
        """Without the folder and the source, which stay on the user's machine."""
        parts = [f"{Path(self.file).name}, line {self.line}"] if self.file else []
        return ", ".join(parts + ([f"layer '{self.layer}'"] if self.layer else []))

    def __str__(self) -> str:
        """Lines to put under a message."""
        source = linecache.getline(self.file, self.line).strip()
        text = f"\n  at {self.file}, line {self.line}: {source}" if self.file else ""
        return text + (f"\n  in the layer '{self.layer}'" if self.layer else "")


def calls_the_model(function: _Function) -> _Function:
    """Marks where a search for the model's frames ends."""
    _callers.add(function.__code__)
    return function


def is_standard(file: str) -> bool:
    return file.startswith("<frozen ") or (file.startswith(_STANDARD) and "-packages" not in file)


@functools.cache
def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and not is_standard(file)


def users_frame(frame: FrameType | None) -> FrameType | None:
    """This one or the nearest of its callers that runs the user's code."""
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def model_frames(frame: FrameType | None, *ends: CodeType) -> Iterator[FrameType]:
    """Those that run the model's code, from this one outwards, as far as a call of one of `ends`."""
    while frame and frame.f_code not in _callers and frame.f_code not in ends:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def in_every_function() -> Any:
    """Inside, a traced node keeps the line that made it. PyTorch would keep only those in functions named `forward`."""

    def users(_: Any, __: Any, frames: traceback.StackSummary) -> traceback.StackSummary:
        start = next((index for index, frame in enumerate(frames) if frame.name == "forward"), len(frames))
        return traceback.StackSummary.from_list([frame for frame in frames[start:] if is_users(frame.filename)])

    return hooked({Hook.NODE_STACK: users})


def of_stack(stack: Stack) -> Place:
    """While the model runs, its own frames tell. Afterwards, the node of the traced graph that is being worked on."""
    file, line, layer = "", 0, ""
    for frame, number in stack:
        code = frame.f_code
        if code in _callers:
            return Place(file, line, layer)
        if is_users(code.co_filename) and not file:
            file, line = code.co_filename, number
        if (module := tracing.running_module(frame)) is not None:
            layer = layer or vars(module).get("export_name", "")
        if node := tracing.running_node(frame):
            return of_node(node)
    return Place()


def of_error(error: BaseException) -> Place:
    for cause in reversed(list(causes(error))):
        if (place := vars(cause).get(IN_ERROR) or of_stack(stack_of(cause))) != Place():
            return place
    return Place()


def summary(error: BaseException) -> str:
    line = str(error).strip().split("\n")[0][:400]
    return line if isinstance(error, trtconv.Error) else f"{type(error).__name__}: {line}"


def stack_of(error: BaseException) -> Stack:
    return reversed(list(traceback.walk_tb(error.__traceback__)))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def of_trace(trace: str, layer: str) -> Place:
    """From the text of a traceback."""
    lines = re.findall(r'File "(.*?)", line (\d+)', trace)
    file, line = next((found for found in reversed(lines) if is_users(found[0])), ("", 0))
    return Place(file, int(line), layer)


def of_node(node: fx.Node) -> Place:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path.startswith(ROOT)]
    return of_trace(node.meta.get("stack_trace") or "", paths[-1].removeprefix(ROOT) if paths else "")
