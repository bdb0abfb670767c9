"""The user's cache folder. A damaged entry counts as missing, and a folder that cannot be written only costs time."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trtconv.errors import Error
from trtconv.files import replacing

_DIGEST_BYTES = 32


def folder() -> Path:
    if own := os.environ.get("TRTCONV_CACHE_DIR"):
        return Path(own)
    shared = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (shared if shared.is_absolute() else Path(os.path.expanduser("~/.cache"))) / "trtconv"  # noqa: PTH111


@contextmanager
def locked(place: Path) -> Iterator[None]:
    """Other writers wait for this folder, where its file system has locks, but never for long."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(place, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            for _ in range(100):
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
        yield


@dataclass(frozen=True)
class Entry:
    """A file of the cache: the SHA-256 of its content, and then the content.

    Attributes:
        most_bytes: Beyond this, the entries of its folder that were used longest ago are removed.
    """

    path: Path
    most_bytes: int

    @classmethod
    def of(cls, kind: str, key: object, most_bytes: int) -> "Entry":
        """`key` is told apart by its `repr`."""
        return cls.named(kind, hashlib.sha256(repr(key).encode()).hexdigest()[:32], most_bytes)

    @classmethod
    def named(cls, kind: str, name: str, most_bytes: int) -> "Entry":
        return cls(folder() / kind / f"{name}.entry", most_bytes)

    def read(self) -> bytes:
        """Nothing, if it is missing or damaged."""
        try:
            with self.path.open("rb") as file:
                digest, content = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return b""
        with suppress(OSError):
            os.utime(self.path)
        return content if hashlib.sha256(content).digest() == digest else b""

    def write(self, content: bytes | memoryview) -> None:
        with suppress(Error, OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self.path) as draft, draft.open("wb") as file:
                file.writelines((hashlib.sha256(content).digest(), content))
            self._trim()

    def _trim(self) -> None:
        entries = {path: path.stat() for path in self.path.parent.glob("*.entry")}
        room = self.most_bytes
        for path in sorted(entries, key=lambda path: (path != self.path, -entries[path].st_mtime_ns)):
            if entries[path].st_size > room:
                path.unlink(missing_ok=True)
            else:
                room -= entries[path].st_size
