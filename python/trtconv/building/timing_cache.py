"""TensorRT's timings of tactics, kept from one build to the next."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtconv.building.backend import Backend
from trtconv.cache import Entry, locked
from trtconv.files import PathLike, write_bytes

_MOST_BYTES = 2**28


@dataclass(frozen=True)
class _NamedFile:
    """In TensorRT's own format, which `trtexec` reads too."""

    path: Path

    def read(self) -> bytes:
        return self.path.read_bytes() if self.path.is_file() else b""

    def write(self, content: memoryview) -> None:
        write_bytes(self.path, content)


@contextmanager
def keeping_timings(backend: Backend, config: Any, path: PathLike | None, key: object) -> Iterator[None]:
    """Around a build. Without a `path` they are in the user's cache folder, under `key`."""
    file = Entry.of("timings", key, _MOST_BYTES) if path is None else _NamedFile(Path(path))
    stored = file.read()
    if (cache := _attach(config, stored)) is None and stored:
        if path is not None:
            message = f"the timing cache {path} is not of this GPU and TensorRT, so a new one is begun."
            warnings.warn(message, stacklevel=1)
        cache = _attach(config, b"")
    backend.take_errors()  # TensorRT 8.5 also logs one for a cache that has nothing from its compiler, Myelin.
    yield
    if cache is not None:
        with locked(file.path.parent):
            # Another build may have added to it meanwhile.
            if (newer := file.read()) not in (stored, b"") and (other := config.create_timing_cache(newer)):
                cache.combine(other, False)
                backend.take_errors()
            file.write(memoryview(cache.serialize()))


def _attach(config: Any, content: bytes) -> Any:
    """The cache, which must outlive the build, or None."""
    cache = config.create_timing_cache(content)
    return cache if cache is not None and config.set_timing_cache(cache, False) else None
