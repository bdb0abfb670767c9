"""What a build shows while it runs, and how Ctrl-C interrupts it."""

import re
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rich.console import Console
from rich.filesize import decimal
from rich.markup import escape
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

Result = TypeVar("Result")
_TIMING = re.compile(r"-+ Timing Runner: (.*)")
_MEMORY = re.compile(r"Total (Activation|Device Persistent|Weights) Memory: (\d+)")
_SECONDS_BETWEEN_LINES = 30


def progress_bar(visible: bool) -> Progress:
    """Drawn on standard error, and only on a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not (visible and console.is_terminal))


class BuildLog:
    """Follows a build by its log, which is all that TensorRT 8 offers. Off a terminal it prints a line now and then."""

    def __init__(self, bar: Progress, title: str, visible: bool) -> None:
        self._bar, self._title, self._prints = bar, title, visible and bar.disable
        self._task = bar.add_task(title, total=None)
        self._start = self._printed = time.monotonic()
        self._memory: dict[str, int] = {}

    def hear(self, message: str) -> None:
        if found := _MEMORY.match(message):
            self._memory[found[1]] = int(found[2])
        elif found := _TIMING.match(message):
            text, now = f"{self._title}: timing {found[1][:60]}", time.monotonic()
            self._bar.update(self._task, description=escape(text))
            if self._prints and now - self._printed >= _SECONDS_BETWEEN_LINES:
                self._printed = now
                print(f"{text} ({now - self._start:.0f} s)", file=sys.stderr, flush=True)

    def memory(self, plan_bytes: int) -> str:
        """What the engine needs on the GPU. The plan's size bounds its weights where TensorRT does not give them."""
        text = f"The engine needs about {decimal(self._memory.get('Weights', plan_bytes))} of GPU memory for weights"
        if "Activation" not in self._memory:
            return f"{text}. TensorRT settles its activations when it is loaded."
        each = self._memory["Activation"] + self._memory.get("Device Persistent", 0)
        return f"{text}, and {decimal(each)} for each execution context besides its inputs and outputs."


def make_monitor(trt: Any, bar: Progress, cancelled: threading.Event) -> Any:
    """One bar for each of the builder's phases."""
    tasks: dict[str, TaskID] = {}

    def phase_start(_: Any, phase: str, parent: str | None, steps: int) -> None:
        tasks[phase] = bar.add_task(escape(phase[:60]), total=steps)

    def step_complete(_: Any, phase: str, step: int) -> bool:
        if phase in tasks:
            bar.update(tasks[phase], completed=step + 1)
        return not cancelled.is_set()

    def phase_finish(_: Any, phase: str) -> None:
        if phase in tasks:
            bar.remove_task(tasks.pop(phase))

    methods = {method.__name__: method for method in (phase_start, step_complete, phase_finish)}
    return type("Monitor", (trt.IProgressMonitor,), methods)()


def interruptible(work: Callable[[], Result], cancelled: threading.Event) -> Result:
    """Runs `work` in a thread, since Python sees no signal while its main thread is inside TensorRT."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True, name="trtconv-build")
    thread.start()
    try:
        return future.result()
    except KeyboardInterrupt:
        cancelled.set()
        thread.join(2)  # TensorRT 8 cannot be cancelled. Later versions stop at their next step.
        raise
