"""`accelerate`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import nn

from trtconv.errors import Error
from trtconv_torch import ops, recognisers
from trtconv_torch.recognisers.tables import FOR_INFERENCE, Function


def accelerate(model: nn.Module) -> ExitStack:
    """Makes the layers that `export` recognises run and train on our kernels, with the parameters that they have.

    The layers' classes and functions are patched, so other models that use them change too. To undo it, call `close()`
    on the result, or use that in a `with` statement.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"the model must be a torch.nn.Module, not a {type(model).__name__}.")
    with ExitStack() as undo:
        for name, module in model.named_modules():
            undo.enter_context(mock.patch.object(module, "export_name", name, create=True))  # For messages.
        for owner, attribute, stand_in in list(_patches(model)):
            undo.enter_context(mock.patch.object(owner, attribute, stand_in, create=True))
        return undo.pop_all()


def _patches(model: nn.Module) -> Iterator[recognisers.Patch]:
    functions: dict[Any, Function] = {}
    for owner, attribute, stand_in in recognisers.patches(model):
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            # Its `apply` would go on to its own backward pass.
            functions[owner] = _without_context(stand_in.__func__)
            yield owner, "apply", staticmethod(functions[owner])
        elif getattr(owner, "__name__", "") in FOR_INFERENCE:
            yield owner, attribute, _unless_training(stand_in, getattr(owner, attribute))
        else:
            yield owner, attribute, stand_in
    # Libraries give `apply` a name of its own when they are imported.
    torchvision = getattr(sys.modules.get("torchvision.ops.deform_conv"), "deform_conv2d", None)
    kinds = {*functions, *(kind for module in model.modules() for kind in type(module).__mro__)}
    names = {kind.__module__ for kind in kinds} | {"torchvision.ops.deform_conv"}
    for home in filter(None, map(sys.modules.get, names | {name.rpartition(".")[0] for name in names})):
        for name, value in vars(home).items():
            if type(value).__name__ in ("method", "builtin_function_or_method") and value.__name__ == "apply":
                if isinstance(value.__self__, type) and value.__self__ in functions:
                    yield home, name, functions[value.__self__]
            elif torchvision and value is torchvision:
                yield home, name, ops.deform_conv


def _without_context(forward: Function) -> Function:
    return lambda *args, **kwargs: forward(None, *args, **kwargs)


def _unless_training(stand_in: Function, original: Function) -> Function:
    return lambda layer, *args, **kwargs: (original if layer.training else stand_in)(layer, *args, **kwargs)
