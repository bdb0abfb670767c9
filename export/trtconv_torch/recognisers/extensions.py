"""Puts stand-ins at the calls of compiled extensions, so that the Python around them runs as it is written."""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trtconv.errors import Error
from trtconv_torch.recognisers import bytecode
from trtconv_torch.recognisers.replacement import Function, Patch, Replacement, never, unpatched
from trtconv_torch.recognisers.tables import COMPILED, Entry

_pretends = contextvars.ContextVar("pretends", default=False)  # That tensors are on a GPU.


@contextlib.contextmanager
def _pretending(value: bool) -> Iterator[None]:
    token = _pretends.set(value)
    try:
        yield
    finally:
        _pretends.reset(token)


class _Globals:
    """A function's globals as attributes. They need not be any module's."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class _Overlay:
    """Takes patches for an object that others share, and has the object's other attributes."""

    def __init__(self, target: Any) -> None:
        self.trtconv_target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trtconv_target, name)


def _calls(function: Any, depth: int = 0) -> Iterator[tuple[FunctionType, bytecode.Reference, list[Entry]]]:
    """The known compiled functions that this one names, or its helpers."""
    function = inspect.unwrap(function) if type(function) is FunctionType else None
    for reference in bytecode.references(function) if bytecode.is_foreign(function) else ():
        entries = COMPILED.get(reference.names[-1]) or COMPILED.get(".".join(reference.names[-2:]))
        if entries and reference.names[0] != "torch":
            yield function, reference, entries
        elif depth < 2:
            yield from _calls(bytecode.split_method(reference.value)[0], depth + 1)


def calls_extension(function: Any) -> bool:
    return any(_calls(unpatched(function)))


def patches(functions: Iterable[Any], eager: bool) -> Iterator[Patch]:
    """For the extensions that the functions call. One that could not be imported is made up."""
    found: dict[tuple[int, str], Patch] = {}
    for function, (names, values), entries in (call for each in functions for call in _calls(unpatched(each))):
        home, name = _Globals(function.__globals__), names[-1]
        owner = values[len(names) - 2] if 1 < len(names) <= len(values) + 1 else None
        if len(names) == 1 and name not in function.__code__.co_freevars:
            owner = home
        elif owner is None or owner is bytecode.MISSING:
            if len(names) != 2 or names[0] in function.__code__.co_freevars:
                continue
            owner = found.setdefault((id(vars(home)), names[0]), (home, names[0], SimpleNamespace()))[2]
        if not isinstance(owner, nn.Module | Tensor):
            original = unpatched(values[-1]) if len(values) == len(names) else None
            if isinstance(owner, mock.NonCallableMock):  # A dummy extension. It would lose the function with the patch.
                owner.__dict__.setdefault(name, original)
            key = id(vars(home) if owner is home else owner), name
            found.setdefault(key, (owner, name, _Compiled(name, original, entries, eager).replacement().value()))
    yield from found.values()
    yield from _operator_patches("torchvision.ops.deform_conv", "torchvision", ["deform_conv2d"], eager)
    if eager:
        yield from _operator_patches("torchvision.ops.boxes", "torchvision", ["nms"], eager)
    yield from _operator_patches("tvdcn.ops.deform_conv", "tvdcn", [f"deform_conv{n}d" for n in (1, 2, 3)], eager)
    scatters = [name.removeprefix("torch_scatter.") for name in COMPILED if name.startswith("torch_scatter.")]
    for module in ("scatter", "segment_coo", "segment_csr"):
        yield from _operator_patches(f"torch_scatter.{module}", "torch_scatter", scatters, eager)


def _operator_patches(module: str, library: str, names: list[str], eager: bool) -> Iterator[Patch]:
    """Operators in `torch.ops`, as that module sees them. PyTorch's exporter must still find the real ones."""
    if home := sys.modules.get(module):
        real = getattr(torch.ops, library)
        overlay, operators, namespace = _Overlay(torch), _Overlay(torch.ops), _Overlay(real)
        vars(overlay)["ops"], vars(operators)[library] = operators, namespace
        for name in names:
            call = _Compiled(name, getattr(real, name, None), COMPILED[f"{library}.{name}"], eager, has_gradient=True)
            yield namespace, name, call.replacement().value()
        yield home, "torch", overlay
        yield home, "_assert_has_ops", never


class _Compiled:
    def __init__(self, name: str, original: Any, entries: list[Entry], eager: bool, has_gradient: bool = False) -> None:
        self._name, self._original, self._eager, self._has_gradient = name, original, eager, has_gradient
        self._entries = [(entry, inspect.signature(entry.stand_in)) for entry in entries]
        self._entries = [pair for pair in self._entries if pair[0].accelerates or not eager]
        # What is replaced only since it cannot be traced would not be traced in Python either.
        self._is_python: bool | None = None if all(entry.accelerates for entry in entries) else False

    def replacement(self) -> Replacement:
        original = self._original if callable(self._original) else self._missing
        return Replacement(self._name, original, self._stand_in, self._applies, None, self._fault, self._output)

    def _missing(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(f"the extension that has {self._name} is not installed")

    def _bound(self, args: Any, kwargs: Any) -> tuple[Entry, dict[str, Any]] | None:
        for entry, signature in self._entries:
            with contextlib.suppress(TypeError):
                arguments = signature.bind(*args, **kwargs).arguments
                if entry.applies(*args, **kwargs):
                    return entry, arguments
        return None

    def _applies(self, *args: Any, **kwargs: Any) -> bool:
        """Not if Python has taken the extension's place, and can be traced itself."""
        if not self._bound(args, kwargs):
            return False
        if self._is_python is None and (self._eager or torch.compiler.is_exporting()):
            self._is_python = False
            if type(self._original) is FunctionType and bytecode.reads_arguments(self._original):
                with contextlib.suppress(Exception):
                    self._original(*(each.clone() if isinstance(each, Tensor) else each for each in args), **kwargs)
                    self._is_python = True
        return not self._is_python

    def _fault(self, *args: Any, **kwargs: Any) -> str | None:
        if _pretends.get():
            return "the original runs only on a GPU"
        return found[0].fault(*args, **kwargs) if (found := self._bound(args, kwargs)) else None

    def _output(self, *args: Any, **kwargs: Any) -> Tensor | None:
        return found[1].get("output") if (found := self._bound(args, kwargs)) else None

    def _stand_in(self, *args: Any, **kwargs: Any) -> Any:
        entry, arguments = self._bound(args, kwargs)  # type: ignore[misc]
        detached = torch.is_grad_enabled() and not self._has_gradient
        with torch.no_grad() if detached else contextlib.nullcontext(), _pretending(False):
            result, output = entry.stand_in(*args, **kwargs), arguments.get("output")
            if output is None:
                return result
            if output.shape != result.shape:
                raise Error(f"{self._name} is given an output of shape {list(output.shape)} for {list(result.shape)}.")
            output.copy_(result)
        return None


class _Device(TorchFunctionMode):
    """Notes whether code asks `is_cuda`, and whether it writes to a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.was_asked = self.has_written = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            self.was_asked = True
            return _pretends.get() or func(*args)
        is_dunder = name.endswith("__")
        in_place = name.startswith(("__i", "__set")) if is_dunder else name.endswith("_")
        self.has_written |= in_place or "out" in kwargs or bool(kwargs.get("inplace"))
        return func(*args, **kwargs)


def as_on_a_gpu(forward: Function) -> Function:
    """Code that refuses tensors on a CPU before it calls its extension is told that they are on a GPU."""
    if "is_cuda" not in inspect.unwrap(forward).__code__.co_names:
        return forward

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        device = _Device()
        try:
            with device:
                return forward(*args, **kwargs)
        except (NotImplementedError, AssertionError, RuntimeError, ValueError):
            if not device.was_asked or device.has_written:
                raise
        with device, _pretending(True):
            return forward(*args, **kwargs)

    return call
