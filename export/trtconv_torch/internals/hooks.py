"""Every attribute of PyTorch that an export replaces for a while."""

import enum
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import SymBool, SymFloat, SymInt, Tensor, fx
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def _of(owner: Any, *names: str) -> tuple[tuple[Any, str], ...]:
    return tuple((owner, name) for name in names)


class Hook(enum.Enum):
    """A comment gives the arguments, where they are not those of a well-known method."""

    DECISION = _of(ShapeEnv, "evaluate_expr")  # The environment, an expression, and its value in the example.
    REQUIREMENT = _of(SymNode, "expect_true")
    OPERATOR = _of(proxy_tensor, "proxy_call")  # The mode, the operator, a flag, and its args and kwargs.
    REPLAY = _of(fx.Interpreter, "call_function")  # The interpreter, the operator, and its args and kwargs.
    CONTIGUOUS = _of(Tensor, "contiguous")
    NODE_STACK = _of(fx.proxy.TracerBase, "_filter_traceback_frames")  # The tracer, and a StackSummary.

    # The mode, the operator, and the operator's arguments.
    FAKE_SLICE = ((fake_impls.op_implementations_dict, torch.ops.aten.slice.Tensor),)

    DATA_SIZE = _of(FakeImplCtx, "create_unbacked_symint")  # The context of an operator's fake implementation.
    SIZE_ARITHMETIC = _of(SymNode, "add", "sub", "mul")
    SIZE_QUOTIENT = _of(SymInt, "__floordiv__") + _of(SymFloat, "__floordiv__")
    SIZE_REMAINDER = _of(SymInt, "__mod__") + _of(SymFloat, "__mod__")
    SIZE_DIVMOD = _of(SymInt, "__divmod__")
    SIZE_ROUNDING = _of(ShapeEnv, "_simplify_floor_div")  # The environment, and the argument of floor or ceil.
    SIZE_TRUTH = _of(SymBool, "__bool__")
    SIZE_AS_INT = _of(SymInt, "__int__") + _of(SymFloat, "__int__")
    SIZE_AS_FLOAT = _of(SymInt, "__float__") + _of(SymFloat, "__float__")
    SIZE_AS_INDEX = _of(SymInt, "__index__")
    SIZE_AS_KEY = _of(SymInt, "__hash__")
    SIZE_AS_TEXT = tuple(pair for kind in (SymInt, SymFloat, SymBool) for pair in _of(kind, "__repr__", "__format__"))

    TENSOR_TRUTH = _of(Tensor, "__bool__")
    TENSOR_LENGTH = _of(Tensor, "__len__")
    TENSOR_AS_LIST = _of(FakeTensor, "tolist")
    TENSOR_AS_TEXT = _of(FakeTensor, "__repr__", "__format__")
    TENSOR_AS_ARRAY = _of(Tensor, "numpy")
    TENSOR_COPY = _of(FakeTensor, "__deepcopy__")
    TENSOR_CHECK = _of(torch, "_check_tensor_all_with")
    INFERENCE_MODE = _of(torch.inference_mode, "__enter__", "__exit__")
    COND = _of(torch, "cond")


@dataclass(frozen=True)
class Intercepted:
    """A handler's first argument. Calling it calls what the hook replaced."""

    original: Callable[..., Any]
    name: str
    caller: FrameType

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)


@contextmanager
def hooked(handlers: Mapping[Hook, Callable[..., Any]]) -> Iterator[None]:
    """Inside, this thread's calls go to `handler(intercepted, *arguments)`. Other threads keep the originals."""
    with ExitStack() as undo:
        for hook, handler in handlers.items():
            for owner, name in hook.value:
                if isinstance(owner, dict):
                    undo.enter_context(mock.patch.dict(owner, {name: _diverted(owner[name], str(name), handler)}))
                else:
                    original = getattr(owner, name, _LACKING[name]) if name in _LACKING else getattr(owner, name)
                    undo.enter_context(mock.patch.object(owner, name, _diverted(original, name, handler), create=True))
        yield


@contextmanager
def sizes_pass_as_numbers(is_asked_by: Callable[[FrameType], bool]) -> Iterator[None]:
    """Inside, `isinstance(size, int)` is true in those frames. It falls back on an object's `__class__`."""

    def getter(plain: type) -> Callable[[Any, str], Any]:
        return lambda size, name: (
            plain if name == "__class__" and is_asked_by(sys._getframe(1)) else object.__getattribute__(size, name)
        )

    with ExitStack() as undo:
        for kind, plain in ((SymInt, int), (SymFloat, float), (SymBool, bool)):
            undo.enter_context(mock.patch.object(kind, "__getattribute__", getter(plain)))
        yield


def _diverted(original: Callable[..., Any], name: str, handler: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        caller: Any = sys._getframe(1)
        while caller.f_code is Intercepted.__call__.__code__:  # An outer handler of the same hook passed it on.
            while caller.f_code is not call.__code__:  # type: ignore[attr-defined]
                caller = caller.f_back
            caller = caller.f_back
        return handler(Intercepted(original, name, caller), *args, **kwargs)

    return call


# What Python does for a class without these methods.
_LACKING = {"__float__": lambda size: float(size.node.int_()), "__divmod__": lambda *_: NotImplemented}
