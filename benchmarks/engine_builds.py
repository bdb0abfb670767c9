"""Runs queues of `trtconv build` commands side by side. Each argument is a queue, in JSON. It needs no PyTorch.

They are threads of one process. Processes would take turns on the GPU, and together be slower than one after another.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from trtconv import cli


def build(queue: list[list[str]]) -> None:
    for arguments in queue:
        start = time.monotonic()
        cli.app(arguments, standalone_mode=False)
        print(f"  built {arguments[1]} in {time.monotonic() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    with ThreadPoolExecutor(len(sys.argv)) as pool:
        list(pool.map(build, map(json.loads, sys.argv[1:])))
