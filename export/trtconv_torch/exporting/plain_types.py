"""A trace gives the model symbolic sizes and fake tensors. When it asks for their class, it gets that of a real run."""

import abc
import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import SymBool, SymFloat, SymInt, Tensor, nn

from trtconv_torch.exporting import places
from trtconv_torch.exporting.state.unknowns import Unknown
from trtconv_torch.exporting.traced_arrays import TracedArray
from trtconv_torch.internals import tracing
from trtconv_torch.internals.hooks import sizes_pass_as_numbers


class _LikeType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:  # A metaclass that was defined during a trace.
            return super().__call__(*args, **kwargs)
        return _plain_type(args[0]) if len(args) == 1 else type(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is _Type else super().__instancecheck__(value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type) if cls is _Type else super().__subclasscheck__(kind)

    def __getitem__(cls, kind: Any) -> Any:
        return type[kind]


class _Type(type, metaclass=_LikeType):
    """Stands in for the builtin `type`, which has no hook."""


_PLAIN = {SymInt: int, SymFloat: float, SymBool: bool, type: _Type}


def _plain_type(value: Any) -> type:
    kind = type(value)
    if issubclass(kind, TracedArray | Unknown):
        return value.__class__
    if issubclass(kind, Tensor) and tracing.is_fake(value):
        return nn.Parameter if isinstance(value, nn.Parameter) else Tensor
    return _PLAIN.get(kind, kind)


@contextmanager
def as_in_a_real_run(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(sizes_pass_as_numbers(_asks_for_a_class))
        for home in _homes(model):
            if "type" not in home:
                home["type"] = _Type
                undo.callback(home.pop, "type", None)
        yield


def _homes(model: nn.Module) -> Iterator[dict[str, Any]]:
    """The globals of all the code that may be the model's. That of its layers need not be in an imported module."""
    for module in list(sys.modules.values()):
        home = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if isinstance(file := home.get("__file__"), str) and file.endswith(".py") and places.is_users(file):
            yield home
    layers = list(model.modules())
    for owner in (*layers, *{kind for layer in layers for kind in type(layer).__mro__}):
        for value in vars(owner).values():
            if type(value) is FunctionType and places.is_users(value.__code__.co_filename):
                yield value.__globals__


def _asks_for_a_class(frame: FrameType) -> bool:
    """Whether the model does. For `numbers.Integral` it goes through `abc`, and for `singledispatch`, `functools`."""
    if frame.f_globals is vars(functools):
        return frame.f_back is not None and places.is_users(frame.f_back.f_code.co_filename)
    asker = frame.f_back if frame.f_globals is vars(abc) and frame.f_back else frame
    return places.is_users(asker.f_code.co_filename) and asker.f_lasti in _questions(asker.f_code)


@functools.lru_cache(1024)
def _questions(code: CodeType) -> set[int]:
    """The offsets of its `isinstance`, `case int()` and `__class__`. PyTorch's compiled functions ask from others."""
    steps = list(dis.get_instructions(code))
    found = {x.offset for x in steps if x.opname == "MATCH_CLASS" or (x.opname, x.argval) == ("LOAD_ATTR", "__class__")}
    for start in (index for index, x in enumerate(steps) if (x.opname, x.argval) == ("LOAD_GLOBAL", "isinstance")):
        depths = itertools.accumulate(dis.stack_effect(step.opcode, step.arg, jump=False) for step in steps[start:])
        for index, depth in enumerate(depths, start):
            if depth == 1 and steps[index].opname.startswith("CALL"):  # Only its result is left on the stack.
                found.update(step.offset for step in steps[index - 1 : index + 1] if step.opname == "PRECALL")
                found.add(steps[index].offset)
                break
    return found
