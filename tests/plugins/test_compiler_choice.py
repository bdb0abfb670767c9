"""Which nvcc the build takes."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.build_tree import build_settings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def configure(tmp_path):
    """Gives a function that configures the project with a value for CUDACXX, and bin/nvcc first on PATH."""
    cmake = build_settings()["CMAKE_COMMAND"]
    on_path = another_nvcc(tmp_path / "bin/nvcc")

    def run(named):
        environment = os.environ | {"CUDACXX": named, "PATH": f"{on_path.parent}{os.pathsep}{os.environ['PATH']}"}
        command = [cmake, "-S", ROOT, "-B", tmp_path / "build", "-DTRTCONV_ARCHITECTURES=90a"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def another_nvcc(path):
    settings = build_settings()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f'#!/bin/sh\nexec {shlex.quote(settings["CMAKE_CUDA_COMPILER"])} {settings["CMAKE_CUDA_FLAGS"]} "$@"\n'
    )
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("named", "taken"),
    [
        ("{}/my cuda/nvcc", "my cuda/nvcc"),
        ("nvcc-12", "bin/nvcc-12"),
        ("nvcc-12 -lineinfo", "bin/nvcc-12"),
        ("", "bin/nvcc"),
    ],
)
def test_cudacxx_comes_before_path_unless_it_is_empty(configure, tmp_path, named, taken):
    another_nvcc(tmp_path / taken)
    done = configure(named.format(tmp_path))
    assert done.returncode == 0, done.stderr
    assert build_settings(tmp_path / "build")["CMAKE_CUDA_COMPILER"] == str(tmp_path / taken)


def test_cudacxx_may_name_the_nvcc_of_the_wheels(configure, tmp_path):
    nvcc = another_nvcc(tmp_path / "nvidia/cu13/bin/nvcc")
    done = configure(str(nvcc))
    assert done.returncode == 0, done.stderr
    assert f'-L"{nvcc.parent}/../lib"' in build_settings(tmp_path / "build")["CMAKE_CUDA_FLAGS"]


def test_a_missing_compiler_is_named(configure, tmp_path):
    done = configure("/no/such/nvcc")
    assert done.returncode != 0
    first_error = done.stderr.split("CMake Error")[1]
    assert "CUDACXX" in first_error
    assert "/no/such/nvcc" in first_error
