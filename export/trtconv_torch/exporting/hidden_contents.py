"""Objects that change and have no attributes to show it, such as a random generator."""

import array
import contextvars
import pickle
import queue
import random
from collections.abc import Callable
from typing import Any

import numpy as np


class Contents:
    """What one such object holds now."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._read, self._write, self._saved = read, write, read()

    def have_changed(self) -> bool:
        """Of the objects in a list it takes the identity."""
        now, saved = self._read(), self._saved
        return list(map(id, now)) != list(map(id, saved)) if isinstance(now, list) else bool(now != saved)

    def restore(self) -> None:
        if self.have_changed():
            self._write(self._saved)


def contents_of(value: Any) -> Contents | None:
    """None for any other object, and for the global generators."""
    kind = type(value)
    if issubclass(kind, random.Random) and kind is not random.SystemRandom and value is not _PYTHONS:
        return Contents(value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState) and value is not _NUMPYS:
        return Contents(lambda: pickle.dumps(value.get_state(False)), lambda old: value.set_state(pickle.loads(old)))
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return Contents(lambda: pickle.dumps(bits.state), lambda old: setattr(bits, "state", pickle.loads(old)))
    if issubclass(kind, array.array | bytearray):
        return Contents(lambda: value[:], lambda old: value.__setitem__(slice(None), old))
    if issubclass(kind, np.ndarray) and value.dtype == object:
        return Contents(
            lambda: list(value.flat), lambda old: [value.flat.__setitem__(*each) for each in enumerate(old)]
        )
    if kind is contextvars.ContextVar:
        return Contents(lambda: [value.get(None)], lambda old: value.set(old[0]))
    if kind is queue.SimpleQueue:
        return Contents(lambda: _refill(value, None), lambda old: _refill(value, old))
    return None


def _refill(waiting: "queue.SimpleQueue[Any]", items: list[Any] | None) -> list[Any]:
    """Gives what it held, and holds that again unless there are other `items`."""
    held = [waiting.get() for _ in range(waiting.qsize())]
    for item in held if items is None else items:
        waiting.put(item)
    return held


_PYTHONS, _NUMPYS = (getattr(draw, "__self__", None) for draw in (random.uniform, np.random.uniform))
