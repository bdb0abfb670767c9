"""Runs tests/runtime in the second Python, where there is one."""

import os
import subprocess
from pathlib import Path

import pytest

FILES = sorted(Path(__file__).parents[1].glob("runtime/test_*.py"))


@pytest.mark.gpu
@pytest.mark.skipif(not os.environ.get("TRTCONV_ENGINE_PYTHON"), reason="tests/runtime runs in this Python")
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_runtime(file):
    command = [
        os.environ["TRTCONV_ENGINE_PYTHON"],
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        file,
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRTCONV_ENGINE_PYTHON": ""})
    print(done.stdout[-6000:], done.stderr[-1000:])
    assert done.returncode == 0
    assert " passed" in done.stdout
