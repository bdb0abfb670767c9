"""Runs queues of `trtconv build` commands side by side. Each argument is a queue, in JSON. It needs no PyTorch.

They are threads of one process. Processes would take turns on the GPU, and together be slower than one after another.
"""

import hashlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trtconv
from trtconv import cli, native
from trtconv.building.backend import get_backend
from trtconv.device import cuda


def _fingerprint(arguments: list[str]) -> str:
    """Of all that decides an engine. Our libraries do too: it stores their workspace sizes, formats and tactics."""
    gpu = cuda.Context.current().describe() if cuda.has_gpu() else None
    digest = hashlib.sha256(repr((arguments, get_backend().name, gpu)).encode())
    sources = Path(trtconv.__file__).parent.rglob("*.py")
    libraries = native.library_path("trtconv").parent.glob("libtrtconv*.so")
    for path in (Path(arguments[1]), *sorted(sources), *sorted(libraries)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def build(queue: list[list[str]]) -> None:
    """Leaves out the engines that are up to date."""
    for arguments in queue:
        engine, fingerprint = Path(arguments[arguments.index("-o") + 1]), _fingerprint(arguments)
        stamp, start = engine.with_suffix(".stamp"), time.monotonic()
        if engine.exists() and stamp.exists() and stamp.read_text() == fingerprint:
            continue
        stamp.unlink(missing_ok=True)
        cli.app(arguments, standalone_mode=False)
        stamp.write_text(fingerprint)
        print(f"  built {engine} in {time.monotonic() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    with ThreadPoolExecutor(len(sys.argv)) as pool:
        list(pool.map(build, map(json.loads, sys.argv[1:])))
