"""Python makes `len`, `int` and `float` return plain numbers, which would fix a dynamic size.

A module that is caught using one on such a size gets a version that passes it on, and the trace starts again.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor

from trtconv_torch.exporting import known_values, places, statements
from trtconv_torch.internals import tracing
from trtconv_torch.internals.hooks import Hook, Intercepted, hooked


class Restart(BaseException):
    """Not an Exception, which the model's code might catch."""


def length(value: Any) -> Any:
    """`len`, which passes a dynamic size on."""
    if isinstance(value, Tensor) and value.dim():
        return value.shape[0]
    return value.__len__() if hasattr(type(value), "__len__") else len(value)


def _is_size(value: Any) -> bool:
    return isinstance(value, SymInt) or (isinstance(value, SymFloat) and tracing.example_value(value) is not None)


def _number_type(plain: type, symbolic: Callable[[Any], Any]) -> type:
    class Like(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and tracing.is_fake(args[0]):  # It may hold a size.
                args = (args[0].item(),)
            return symbolic(args[0]) if len(args) == 1 and _is_size(args[0]) else plain(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, (plain, SymInt if plain is int else SymFloat))

    return Like(plain.__name__, (), {})


STAND_INS = {"len": length, "int": _number_type(int, torch.sym_int), "float": _number_type(float, torch.sym_float)}


class SymbolicBuiltins:
    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self.replaced: list[tuple[dict[str, Any], str]] = []  # A module's globals, and the builtin.

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            for home, name in self.replaced:
                home[name] = STAND_INS[name]
                undo.callback(home.pop, name)
            hooks = (Hook.TENSOR_LENGTH, Hook.SIZE_AS_INT, Hook.SIZE_AS_FLOAT)
            undo.enter_context(hooked(dict.fromkeys(hooks, self._watch)))
            yield

    def _watch(self, convert: Intercepted, value: Any) -> Any:
        frame, name = convert.caller, convert.name.strip("_")
        if frame.f_globals is vars(known_values):  # The model converts a tensor that holds this size.
            frame = places.users_frame(frame) or frame
        if self._enabled and name in frame.f_code.co_names and places.is_users(frame.f_code.co_filename):
            size = length(value) if isinstance(value, Tensor) and value.dim() else value
            if isinstance(size, SymInt | SymFloat) and can_replace(frame, name):
                self.replaced.append((frame.f_globals, name))
                raise Restart
        return convert(value)


def can_replace(frame: FrameType, name: str) -> bool:
    """Only where the module merely calls the builtin, tests with `isinstance`, and annotates."""
    if name in frame.f_globals:
        return False
    if name == "len":
        return True
    if (tree := statements.module_source(frame)) is None:
        return False
    harmless: set[ast.AST] = set()
    for node in ast.walk(tree):
        parts = [getattr(node, field, None) for field in ("annotation", "returns")]
        if isinstance(node, ast.Call):
            harmless.add(node.func)
            parts += node.args[1:] if getattr(node.func, "id", "") == "isinstance" else []
        harmless.update(inner for part in parts if part for inner in ast.walk(part))
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]
    return bool(uses) and harmless.issuperset(uses)
