"""Puts a model into its exportable state for a while, and leaves it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    saved = [(module, dict(module.__dict__)) for module in model.modules()]
    try:
        for module, _ in saved:
            module.training = False
            if isinstance(module, WRAPPERS):
                module.forward = module.module.__call__  # type: ignore[method-assign]
        yield
    finally:
        for module, state in saved:
            module.__dict__.clear()
            module.__dict__.update(state)
