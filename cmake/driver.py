"""What fits this machine's NVIDIA driver, for the Makefile. It runs before anything is installed.

driver.py bindings|tensorrt prints a requirement for pip. driver.py nvcc prints a value for CUDACXX, or nothing where
the build's own choice fits.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST_NVCC, WHEELS_NVCC = (12, 6), (13, 0)


def driver_major() -> int | None:
    """The newest major version of CUDA that we support and the driver runs. None without a GPU."""
    try:
        library, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    if library.cuInit(0) or library.cuDriverGetVersion(ctypes.byref(number)):
        return None
    if number.value < 12000:
        version = f"{number.value // 1000}.{number.value % 1000 // 10}"
        sys.exit(f"error: the NVIDIA driver runs CUDA up to {version}, and trtconv needs 12. Upgrade the driver.")
    return min(number.value // 1000, 13)


def bindings(major: int | None) -> str:
    return f"cuda-bindings>=12.8,<{(major or 13) + 1}"


def tensorrt(major: int | None) -> str:
    """Without a GPU, only TensorRT-RTX can build an engine."""
    return f"tensorrt-cu{major}>=10,<12" if major else "tensorrt-rtx>=1.7,<1.8"


def _version(nvcc: str) -> tuple[int, ...]:
    try:
        found = re.search(r"release (\d+)\.(\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    except (OSError, subprocess.CalledProcessError):
        return ()
    return tuple(map(int, found.groups())) if found else ()


def nvcc(major: int | None, toolkits: Path = Path("/usr/local")) -> str:
    """The build looks in the same places, and then takes the nvcc of NVIDIA's wheels."""
    if os.environ.get("CUDACXX") or major is None:
        return os.environ.get("CUDACXX", "")
    folders = [os.environ.get("PATH", ""), os.environ.get("CUDA_HOME", "") + "/bin", str(toolkits / "cuda/bin")]
    usual = shutil.which("nvcc", path=os.pathsep.join(folders))
    if OLDEST_NVCC <= (_version(usual) if usual else WHEELS_NVCC) < (major + 1,):
        return ""
    others = {path: _version(path) for path in map(str, toolkits.glob("cuda-*/bin/nvcc"))}
    fitting = [path for path, version in others.items() if OLDEST_NVCC <= version < (major + 1,)]
    if not fitting:  # The wheels of CUDA 12 have no nvcc.
        sys.exit(
            f"error: the NVIDIA driver runs CUDA {major}, and there is no nvcc from 12.6 to {major}.x. Install that "
            f"toolkit (`conda install -c conda-forge 'cuda-nvcc={major}.*'` will do), or name its nvcc in CUDACXX."
        )
    return max(fitting, key=others.__getitem__)


if __name__ == "__main__":
    print({"bindings": bindings, "tensorrt": tensorrt, "nvcc": nvcc}[sys.argv[1]](driver_major()))
