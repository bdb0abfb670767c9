"""A progress bar for a build, which Ctrl-C can interrupt."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

Result = TypeVar("Result")


def progress_bar(visible: bool) -> Progress:
    """Drawn on standard error, and only on a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not (visible and console.is_terminal))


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
