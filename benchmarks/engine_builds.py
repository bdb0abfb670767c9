"""Runs `trtconv build` commands side by side. Each argument is a JSON list of one's arguments. It needs no PyTorch.

They are threads of one process. Processes would take turns on the GPU, and together be slower than one after another.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from trtconv import cli


def build(arguments: list[str]) -> None:
    cli.app(arguments, standalone_mode=False)


if __name__ == "__main__":
    with ThreadPoolExecutor(len(sys.argv)) as pool:
        list(pool.map(build, map(json.loads, sys.argv[1:])))
