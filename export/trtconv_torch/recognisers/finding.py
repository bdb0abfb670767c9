"""Finds in a model what the tables name, and makes the patches."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from trtconv.errors import Error
from trtconv_torch.recognisers import attention_copies, bytecode, extensions, registered, signatures
from trtconv_torch.recognisers.replacement import Function, Patch, Replacement, binding_of, never, unpatched
from trtconv_torch.recognisers.tables import CALLERS, FUNCTIONS, GLOBALS, LIBRARIES, METHODS, Entry
from trtconv_torch.recognisers.versions import unknown_part

ADVICE = "trtconv_unknown_code"  # An attribute of an exception from code that was run as it is written.
_WITHOUT_EXTENSION = (NotImplementedError, NameError, AttributeError, ImportError, RuntimeError)
_CALLABLES = (FunctionType, MethodType, functools.partial)
_registered: dict[type, Function] = {}


def register_layer(layer_class: type[nn.Module], forward: Callable[..., Any]) -> None:
    """Teaches the exporter a layer: while exporting, `forward(layer, *arguments)` stands in for the class's own.

    Write `forward` with `trtconv_torch.ops` and ordinary PyTorch.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, nn.Module) and callable(forward)):
        raise Error("register_layer takes a subclass of torch.nn.Module and a function.")
    _registered[layer_class] = forward


def patches(model: nn.Module, eager: bool = False) -> Iterator[Patch]:
    """Classes are patched and not instances, so that a subclass with a `forward` of its own keeps it.

    Args:
        eager: For `accelerate`, where gradients count, and nothing is replaced only so that it can be traced.
    """
    classes = {kind: module for module in model.modules() for kind in type(module).__mro__ if _is_foreign(kind)}
    homes = {home for kind in classes if (home := sys.modules.get(kind.__module__))}
    classes = {kind: module for kind, module in classes.items() if kind not in _registered}
    functions = list(filter(_is_foreign, dict.fromkeys(bytecode.subclasses(torch.autograd.Function))))
    for kind, forward in _registered.items():
        original = unpatched(inspect.getattr_static(kind, "forward"))
        if forward is not original:
            yield kind, "forward", Replacement(kind.__name__, original, forward, is_registered=True).value()
    beside = [found for home in homes for name in METHODS if isinstance(found := vars(home).get(name), type)]
    for kind in dict.fromkeys((*type.__subclasses__(object), *classes, *filter(_is_dict, beside))):
        for attribute, entry in METHODS.get(kind.__name__, {}).items():
            if all(hasattr(classes.get(kind), word) for word in entry.words) and (entry.accelerates or not eager):
                yield from _method_patches(kind, attribute, entry, eager)
    for home in homes.union(filter(None, map(sys.modules.get, LIBRARIES))):
        for name in GLOBALS.keys() & vars(home).keys():
            if GLOBALS[name].accelerates or not eager:
                yield from _global_patches(home, name, eager)
    yield from attention_copies.patches(model, classes, homes)
    applies: dict[type, Function] = {}
    for kind in functions:
        yield from _function_patches(kind, eager, applies)
    yield from _alias_patches(applies, classes)
    callers = [getattr(sys.modules.get(home), name, None) for home, name in CALLERS.items()]
    yield from extensions.patches([*(vars(kind).get("forward") for kind in (*functions, *classes)), *callers], eager)
    yield from registered.patches(model)


def _is_foreign(kind: type) -> bool:
    return not str(kind.__module__).startswith(("torch.", "trtconv_torch.", "builtins"))


def _is_dict(kind: type) -> bool:
    return issubclass(kind, dict)


def _as_written(original: Function, name: str, unknown: Callable[..., str | None], eager: bool) -> Function:
    """Explains a failure of code that has a known name. `unknown` gives the part of it that we do not know."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if isinstance(error, Error | torch.OutOfMemoryError) or not (part := unknown(*args, **kwargs)):
                raise
            advice = (
                f"{name} was run as it is written, since trtconv has no stand-in for this code of {part}. Give its "
                "layer a forward in PyTorch with trtconv_torch.register_layer."
            )
            if eager and isinstance(error, _WITHOUT_EXTENSION):
                raise Error(f"{name} fails with {type(error).__name__}: {error}\n{advice}") from error
            vars(error).setdefault(ADVICE, advice)
            raise

    return call


class _Method:
    """Whether it is known depends on the call: a subclass or an instance may have its own version of what it calls."""

    def __init__(self, original: FunctionType, name: str, entry: Entry, eager: bool) -> None:
        self._original, self._name, self._entry, self._eager = original, name, entry, eager
        self._verdicts: dict[Any, str | None] = {}

    def unknown(self, instance: Any, *args: Any, **kwargs: Any) -> str | None:
        arguments = (*args, *kwargs.values())
        own = (each for each in vars(instance).items() if type(each[1]) in _CALLABLES)
        key = (instance if isinstance(instance, type) else type(instance), *own, *map(type, arguments))
        if key not in self._verdicts:
            self._verdicts[key] = next(filter(None, self._unknown_parts(instance, arguments)), None)
        return self._verdicts[key]

    def _unknown_parts(self, instance: Any, arguments: tuple[Any, ...]) -> Iterator[str | None]:
        yield unknown_part(self._original, self._name, instance, gradients=self._eager)
        names = () if bytecode.is_stub(self._original) else self._entry.argument_methods
        for argument, name in itertools.product(arguments, names):
            if bytecode.is_foreign(method := getattr(type(argument), name, None)):
                yield unknown_part(method, name, argument)

    def applies(self, *args: Any, **kwargs: Any) -> bool:
        return not self.unknown(*args, **kwargs) and self._entry.applies(*args, **kwargs)


def _method_patches(kind: type, attribute: str, entry: Entry, eager: bool) -> Iterator[Patch]:
    declared = inspect.getattr_static(kind, attribute, None)
    original, name = unpatched(declared), f"{kind.__name__}.{attribute}"
    if type(original) is FunctionType:
        method, label = _Method(original, name, entry, eager), name.removesuffix(".forward")
        as_written, binding = _as_written(original, label, method.unknown, eager), binding_of(declared)
        parts = label, original, entry.stand_in, method.applies, as_written, entry.fault
        yield kind, attribute, Replacement(*parts, binding=binding, entries=entry.entries).value()


def _global_patches(home: ModuleType, name: str, eager: bool) -> Iterator[Patch]:
    original, entry = unpatched(vars(home)[name]), GLOBALS[name]
    parts = {name: original}
    if isinstance(original, type):  # An autograd function of PyTorch 0.4, whose instances are called.
        methods = ("__init__", "forward", "backward") if eager else ("__init__", "forward")
        parts = {f"{name}.{each}": inspect.getattr_static(original, each, None) for each in methods}
    is_static = binding_of(parts.get(f"{name}.forward"))  # Then it is one of today's autograd functions.
    if not is_static and not any(unknown_part(part, label, gradients=eager) for label, part in parts.items()):
        yield home, name, Replacement(name, original, entry.stand_in, entry.applies, fault=entry.fault).value()


def _function_patches(kind: Any, eager: bool, applies: dict[type, Function]) -> Iterator[Patch]:
    """Adds to `applies` what takes the place of the class's `apply`, which would go on to its own backward pass."""
    name, declared = kind.__name__, inspect.getattr_static(kind, "forward") if eager else vars(kind).get("forward")
    forward, backward = unpatched(declared), unpatched(inspect.getattr_static(kind, "backward"))
    if type(forward) is not FunctionType or not (name in FUNCTIONS or extensions.calls_extension(forward)):
        return
    forms = (
        (entry, signatures.adapted(name, forward, entry)) for entry in FUNCTIONS.get(name, ()) if entry.describes(kind)
    )
    entry, stand_in = next(((entry, found) for entry, found in forms if found), (None, None))
    part = unknown_part(forward, f"{name}.forward", gradients=eager) if entry else f"{name}.forward"
    if eager and entry and not part and entry.has_gradient:
        part = unknown_part(backward, f"{name}.backward") if entry.accelerates else f"{name}.backward"
        part = f"{name}.apply" if bytecode.is_foreign(unpatched(inspect.getattr_static(kind, "apply"))) else part
    if entry and stand_in and not part:
        replacement = Replacement(name, forward, stand_in, binding=staticmethod)
        if not eager or not entry.has_gradient:
            yield kind, "forward", replacement.value()
            return
        applies[kind] = functools.partial(stand_in, None)
        yield kind, "apply", classmethod(_unless_inherited(kind, applies[kind]))
        return
    as_written = extensions.as_on_a_gpu(forward) if extensions.calls_extension(forward) else forward
    methods = [("forward", forward, as_written), ("backward", backward, backward)]
    for method, original, run in methods if eager and not bytecode.is_stub(backward) else methods[:1]:
        explained = _as_written(run, name, lambda *_, **__: part, eager)
        yield kind, method, Replacement(name, original, never, never, explained, binding=staticmethod).value()  # type: ignore[arg-type]


def _unless_inherited(kind: Any, stand_in: Function) -> Function:
    """A subclass may have its own `backward`."""

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return (stand_in if cls is kind else super(kind, cls).apply)(*args, **kwargs)

    return apply


def _alias_patches(applies: dict[type, Function], classes: dict[type, nn.Module]) -> Iterator[Patch]:
    """Libraries give `apply` a name of its own when they are imported."""
    names = {kind.__module__ for kind in (*applies, *classes)} if applies else set()
    for home in filter(None, map(sys.modules.get, names | {name.rpartition(".")[0] for name in names})):
        for name, value in list(vars(home).items()):
            if type(value) in (MethodType, BuiltinMethodType) and (kind := bytecode.applied(value)) in applies:
                yield home, name, Replacement(name, value, applies[kind]).value()
