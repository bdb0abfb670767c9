"""Puts a model into its exportable state for a while, and leaves it as it was."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn

from trtconv_torch import recognisers

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
Wrap = Callable[[Any, str, Any], Any]  # Takes a patch, and gives what is put in the place of its stand-in.
_lock = threading.RLock()  # Classes are patched, and all threads share those.


@contextmanager
def exportable(model: nn.Module, wrap: Wrap | None = None) -> Iterator[None]:
    with _lock, ExitStack() as undo:
        for name, module in model.named_modules():
            # A forward may set attributes, replace buffers, and add to the module's lists.
            for container in (vars(module), *vars(module).values()):
                if type(container) in (list, set, dict, OrderedDict):
                    undo.callback(_refill, container, container.copy())
            vars(module).update(training=False, export_name=name)
            if isinstance(module, WRAPPERS):
                vars(module)["forward"] = module.module.__call__
        for owner, attribute, stand_in in list(recognisers.patches(model)):
            stand_in = wrap(owner, attribute, stand_in) if wrap else stand_in
            undo.enter_context(mock.patch.object(owner, attribute, stand_in, create=True))
        yield


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def copy_tensors(model: nn.Module, device: str | None) -> None:
    """Inside `exportable`, gives a real run its own copies of the tensors, which a forward may change in place."""

    def copied(tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(device or tensor.device, copy=True)
        return nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy

    states: list[Any] = [state for part in model.modules() for state in (vars(part), part._buffers, part._parameters)]
    tensors = {id(value): value for state in states for value in state.values() if isinstance(value, Tensor)}
    copies = {key: copied(tensor) for key, tensor in tensors.items()}  # Shared weights stay shared.
    for state in states:
        state.update({name: copies[id(value)] for name, value in state.items() if id(value) in copies})
