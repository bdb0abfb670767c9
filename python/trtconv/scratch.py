"""Scratch folders that are removed on SIGTERM too."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_open: set[str] = set()


def _remove_all_and_terminate(*_: object) -> None:
    for folder in list(_open):
        shutil.rmtree(folder, ignore_errors=True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """In `parent`, or among the temporary files. A host's own handler of SIGTERM is left alone."""
    handles = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if handles:
        signal.signal(signal.SIGTERM, _remove_all_and_terminate)
    folder = ""
    try:
        with tempfile.TemporaryDirectory(prefix=".trtconv-" if parent else "trtconv-", dir=parent) as folder:
            _open.add(folder)
            yield Path(folder)
    finally:
        _open.discard(folder)
        if handles:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
