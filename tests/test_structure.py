"""Imports run one way: export, then python, then plugins."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_trtconv_imports_neither_pytorch_nor_the_exporter():
    script = """
import importlib, pkgutil, sys, trtconv
for module in pkgutil.walk_packages(trtconv.__path__, "trtconv."):
    if not module.name.startswith(("trtconv.__main__", "trtconv.lib")):
        importlib.import_module(module.name)
print(*sorted({"torch", "trtconv_torch", "onnxruntime"} & sys.modules.keys()), end="")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == ""


def test_only_the_adapters_name_tensorrt():
    sources = [path for path in (ROOT / "plugins").rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    naming = {path.parent.name for path in sources if re.search(r'nvinfer1|#include "tensorrt/', path.read_text())}
    assert naming == {"tensorrt"}
