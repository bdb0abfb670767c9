"""A bounded set of execution contexts that threads share."""

import threading
from collections.abc import Callable

from trtconv.errors import Error
from trtconv.runtime.execution_context import ExecutionContext
from trtconv.signature import Sizes


class ContextPool:
    """A call gets a context that has its shapes already if one is idle, since that context's graphs are still valid."""

    def __init__(self, make: Callable[[bool], ExecutionContext], size: int) -> None:
        self.make = make
        self._unmade = size - 1
        self._idle = [make(True)]  # The longest idle comes first.
        self._lock = threading.RLock()  # Taken directly, which is quicker than through the condition.
        self._changed = threading.Condition(self._lock)

    def take(self, shapes: tuple[Sizes, ...]) -> ExecutionContext:
        with self._lock:
            while True:
                for execution in reversed(self._idle):
                    if execution.shapes == shapes or execution.shapes is None:
                        self._idle.remove(execution)
                        return execution
                if self._unmade:
                    self._unmade -= 1
                    try:
                        return self.make(False)
                    except Error:  # Out of memory. The contexts that exist will do.
                        self._unmade = 0
                if self._idle:
                    return self._idle.pop(0)
                self._changed.wait()

    def graph_count(self) -> int:
        """The CUDA graphs that the idle contexts hold."""
        with self._lock:
            return sum(len(execution.graphs) for execution in self._idle)

    def give_back(self, execution: ExecutionContext) -> None:
        with self._lock:
            self._idle.append(execution)
            self._changed.notify()
