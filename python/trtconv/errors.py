"""The one exception that a user's mistake raises."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class Error(Exception):
    """Says what is wrong, where, and what to do about it."""

    __module__ = "trtconv"


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place` before the message of any Error raised inside."""
    try:
        yield
    except Error as error:
        raise Error(f"{place}: {error}") from None


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that needs an optional dependency, or names the extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Error(f"{purpose} needs the package '{error.name}'. Run: pip install 'trtconv[{extra}]'") from None


def quoted(names: Iterable[object]) -> str:
    """Lists names for a message."""
    items = [repr(name) for name in names]
    return ", ".join(items[:12]) + (f" and {len(items) - 12} more" if len(items) > 12 else "") or "none"
