"""Lends TensorRT's builders to threads, so that they cannot freeze the interpreter.

A Builder is made and destroyed with the GIL held, under a lock of TensorRT's own. A thread that logs under that lock
needs the GIL for our logger, and the two would wait for each other. So builders are made and destroyed only while no
build is running, and a thread that comes during one takes the next builder that is free.
"""

import threading
import traceback
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")


class BuilderPool:
    def __init__(self, make: Callable[[], Any], lock: "threading.RLock") -> None:
        self._make, self._changed = make, threading.Condition(lock)
        self._waiting: list[Hashable] = []
        self._idle: list[tuple[Hashable, Any]] = []
        self._lent = self._keepers = 0

    def use(self, device: Hashable, work: Callable[[Any], Result]) -> Result:
        """`work` gets a builder for the current CUDA context, which `device` names, and must not keep it."""
        self._waiting.append(device)  # Outside the lock, so that a thread that is making builders makes ours too.
        with self._changed:
            try:
                self._changed.wait_for(lambda: not self._lent or self._idle_for(device))
                while not self._lent and len(self._idle_for(device)) < self._waiting.count(device):
                    self._idle.append((device, self._make()))
            finally:
                self._waiting.remove(device)
            builder = self._idle.pop(self._idle_for(device)[0])[1]
            self._lent += 1
        try:
            return work(builder)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They would destroy the builder at some later time.
            raise
        finally:
            with self._changed:
                self._idle.append((device, builder))
                del builder
                self._lent -= 1
                self._trim()
                self._changed.notify_all()

    def keep_for(self, owner: object) -> None:
        """TensorRT loads its kernels again for each build, unless a builder stays alive. Keeps one for `owner`."""
        with self._changed:
            self._keepers += 1
        weakref.finalize(owner, self._let_go).atexit = False

    def _let_go(self) -> None:
        with self._changed:
            self._keepers -= 1
            self._trim()

    def _idle_for(self, device: Hashable) -> list[int]:
        return [index for index, (own, _) in enumerate(self._idle) if own == device]

    def _trim(self) -> None:
        if not self._lent and not self._waiting and not self._keepers:
            self._idle.clear()
