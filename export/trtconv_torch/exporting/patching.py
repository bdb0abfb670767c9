"""Puts a model into its exportable state for a while, and leaves it as it was."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn

from trtconv_torch import recognisers

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_lock = threading.RLock()  # Classes are patched, and all threads share those.


@contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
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
            undo.enter_context(mock.patch.object(owner, attribute, stand_in, create=True))
        yield


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def copy_buffers(model: nn.Module) -> None:
    """Inside `exportable`, gives a real run its own copies of the tensors that a forward may change in place."""
    for module in model.modules():
        for state in (vars(module), module._buffers):
            state.update({name: value.detach().clone() for name, value in state.items() if isinstance(value, Tensor)})
