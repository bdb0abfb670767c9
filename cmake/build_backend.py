"""scikit-build-core's backend, which also asks for NVIDIA's wheels where the machine has no CUDA toolkit.

Run as a script, it prints that requirement, or nothing.
"""

import importlib
import os
import shutil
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


if __name__ == "__main__":
    print(*missing_compiler())
