"""Puts a model into its exportable state for a while, and leaves it as it was."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from torch import nn

from trtconv_torch import recognisers

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_lock = threading.RLock()  # Classes are patched, and all threads share those.


@contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    with _lock, ExitStack() as undo:
        for name, module in model.named_modules():
            # Buffers that forward replaces are in a dict of their own.
            for state in (vars(module), module._buffers):
                undo.enter_context(mock.patch.dict(state))
            vars(module).update(training=False, export_name=name)
            if isinstance(module, WRAPPERS):
                vars(module)["forward"] = module.module.__call__
        for owner, attribute, stand_in in list(recognisers.patches(model)):
            undo.enter_context(mock.patch.object(owner, attribute, stand_in, create=True))
        yield
