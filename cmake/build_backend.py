"""scikit-build-core's backend, which also asks for NVIDIA's wheels where the machine has no CUDA toolkit.

Run as a script, it prints that requirement, or nothing.
"""

import importlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any


def __getattr__(name: str) -> Any:
    return getattr(importlib.import_module("scikit_build_core.build"), name)


def missing_compiler() -> list[str]:
    folders = [os.environ.get("PATH", ""), os.environ.get("CUDA_HOME", "") + "/bin", "/usr/local/cuda/bin"]
    if os.environ.get("CUDACXX") or shutil.which("nvcc", path=os.pathsep.join(folders)):
        return []
    return ["cuda-toolkit[nvcc,cudart,cccl]==13.0.*"]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*__getattr__("get_requires_for_build_wheel")(config_settings), *missing_compiler()]


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*__getattr__("get_requires_for_build_editable")(config_settings), *missing_compiler()]


def _show_wheels_to_cmake() -> None:
    """pip installs what a backend asks for into a folder of its own, which scikit-build-core does not pass on."""
    folders = [folder for folder in sys.path if Path(folder, "nvidia/cu13/bin/nvcc").exists()]
    os.environ["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, [os.environ.get("CMAKE_PREFIX_PATH"), *folders]))


def build_wheel(*arguments: Any, **options: Any) -> str:
    _show_wheels_to_cmake()
    return __getattr__("build_wheel")(*arguments, **options)


def build_editable(*arguments: Any, **options: Any) -> str:
    _show_wheels_to_cmake()
    return __getattr__("build_editable")(*arguments, **options)


if __name__ == "__main__":
    print(*missing_compiler())
