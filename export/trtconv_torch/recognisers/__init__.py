"""Other libraries' layers and functions, which the exporter runs on our operators.

They are known by name, so those libraries are never imported, and their compiled extensions are not needed.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from trtconv.errors import Error
from trtconv_torch.recognisers import (
    attention,
    attention_copies,
    deformable,
    detection,
    masked,
    pillars,
    signatures,
    spconv,
    tvdcn,
)
from trtconv_torch.recognisers.tables import FUNCTIONS, GLOBALS, LAYERS, LIBRARIES, METHODS

__all__ = ["attention", "deformable", "detection", "masked", "pillars", "register_layer", "spconv", "tvdcn"]

Patch = tuple[Any, str, Any]  # An object, an attribute, and what stands in for it.
_registered: dict[type, Callable[..., Any]] = {}


def register_layer(layer_class: type[nn.Module], forward: Callable[..., Any]) -> None:
    """Teaches the exporter a layer: while exporting, `forward(layer, *arguments)` stands in for the class's own.

    Write `forward` with `trtconv_torch.ops` and ordinary PyTorch.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, nn.Module) and callable(forward)):
        raise Error("register_layer takes a subclass of torch.nn.Module and a function.")
    _registered[layer_class] = forward


def is_registered(owner: Any) -> bool:
    return owner in _registered


def subclasses(root: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(root)
    for child in children:
        yield child
        yield from subclasses(child)


def patches(model: nn.Module) -> Iterator[Patch]:
    """Classes are patched and not instances, so that a subclass with a `forward` of its own keeps it."""
    classes = {
        kind: module
        for module in model.modules()
        for kind in type(module).__mro__
        if not kind.__module__.startswith(("torch.", "trtconv_torch."))
    }
    for kind, module in classes.items():
        if kind.__name__ in LAYERS and kind not in _registered:
            attributes, forward = LAYERS[kind.__name__]
            if all(hasattr(module, name) for name in attributes):
                yield kind, "forward", forward
    yield from attention_copies.patches(model, [kind for kind in classes if kind not in _registered])
    for kind, forward in _registered.items():
        yield kind, "forward", forward
    for kind in set(subclasses(torch.autograd.Function)):
        forms = (signatures.adapted(kind, *form) for form in FUNCTIONS.get(kind.__name__, ()))
        if adapted := next(filter(None, forms), None):
            yield kind, "forward", staticmethod(adapted)
    for home in set(map(sys.modules.get, (*(kind.__module__ for kind in classes), *LIBRARIES))) - {None}:
        for name, replace in GLOBALS.items():
            if name in vars(home):
                yield home, name, replace(vars(home)[name])
    for kind in (*type.__subclasses__(object), *classes):
        for name, method in METHODS.get(kind.__name__, {}).items():
            yield kind, name, method
