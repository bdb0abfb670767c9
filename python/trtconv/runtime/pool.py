"""A bounded set of slots that threads share."""

import threading
from collections.abc import Callable

from trtconv.errors import Error
from trtconv.runtime.slot import Slot
from trtconv.signature import Sizes


class SlotPool:
    """A call gets a slot that has its shapes already if one is idle, since that slot's graphs are still valid."""

    def __init__(self, make: Callable[[bool], Slot], size: int) -> None:
        self.make = make
        self._unmade = size - 1
        self._idle = [make(True)]  # The longest idle comes first.
        self._lock = threading.RLock()  # Taken directly, which is quicker than through the condition.
        self._changed = threading.Condition(self._lock)

    def take(self, shapes: tuple[Sizes, ...]) -> Slot:
        with self._lock:
            while True:
                for slot in reversed(self._idle):
                    if slot.shapes == shapes or slot.shapes is None:
                        self._idle.remove(slot)
                        return slot
                if self._unmade:
                    self._unmade -= 1
                    try:
                        return self.make(False)
                    except Error:  # Out of memory. The slots that exist will do.
                        self._unmade = 0
                if self._idle:
                    return self._idle.pop(0)
                self._changed.wait()

    def give_back(self, slot: Slot) -> None:
        with self._lock:
            self._idle.append(slot)
            self._changed.notify()
