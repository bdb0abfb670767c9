"""What is installed, and what is refused, for each driver."""

import runpy
from pathlib import Path

import pytest

import trtconv
from trtconv import native
from trtconv.building import backend

driver = runpy.run_path(str(Path(__file__).parents[2] / "cmake/driver.py"))


@pytest.mark.parametrize("major", [12, 13])
def test_make_and_our_messages_ask_for_the_drivers_builds(major):
    assert driver["tensorrt"](major) == backend.requirement("tensorrt", major) == f"tensorrt-cu{major}>=10,<12"
    assert driver["bindings"](major).endswith(f"<{major + 1}")
    assert driver["tensorrt"](None).startswith("tensorrt-rtx")


@pytest.mark.parametrize(
    ("major", "installed", "taken"),
    [
        (13, {}, ""),
        (13, {"cuda": "12.8"}, ""),
        (12, {"cuda": "12.8"}, ""),
        (12, {"cuda": "13.0", "cuda-12.6": "12.6", "cuda-12.9": "12.9", "cuda-13.0": "13.0"}, "cuda-12.9"),
        (13, {"cuda": "11.8", "cuda-13.1": "13.1"}, "cuda-13.1"),
        (12, {}, None),
        (12, {"cuda": "13.0", "cuda-12.2": "12.2"}, None),
    ],
)
def test_the_compiler_fits_the_driver(major, installed, taken, tmp_path, monkeypatch):
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    for folder, version in installed.items():
        (tmp_path / folder / "bin").mkdir(parents=True)
        (tmp_path / folder / "bin/nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V'\n")
        (tmp_path / folder / "bin/nvcc").chmod(0o755)
    if taken is None:
        with pytest.raises(SystemExit, match=r"driver runs CUDA 12.*CUDACXX"):
            driver["nvcc"](major, tmp_path)
    else:
        assert driver["nvcc"](major, tmp_path) == (taken and str(tmp_path / taken / "bin/nvcc"))


def test_a_driver_that_is_too_old_is_named():
    ours = int(native.build_info()["cuda"].split(".")[0])
    backend.check_driver((13, 0), "tensorrt", [13])
    backend.check_driver((ours, 0), "tensorrt", [])
    with pytest.raises(trtconv.Error, match=r"for CUDA 13, but .* up to 12\.6\. .*'tensorrt-cu12>=10,<12'"):
        backend.check_driver((12, 6), "tensorrt", [13])
    with pytest.raises(trtconv.Error, match=f"compiled with CUDA {ours}"):
        backend.check_driver((ours - 1, 8), "tensorrt", [])


@pytest.mark.skipif("tensorrt_rtx" not in backend.installed_modules(), reason="needs TensorRT-RTX")
def test_a_wheels_cuda_is_found():
    assert backend._wheel_toolkits("tensorrt_rtx") in ([12], [13])
