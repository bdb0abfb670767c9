"""Imports run one way: export, then python, then plugins."""

import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_trtconv_imports_neither_pytorch_nor_the_exporter():
    script = """
import importlib, pkgutil, sys, trtconv
for module in pkgutil.walk_packages(trtconv.__path__, "trtconv."):
    if not module.name.startswith(("trtconv.__main__", "trtconv.lib")):
        importlib.import_module(module.name)
print(*sorted({"torch", "trtconv_torch", "onnxruntime", "onnxscript"} & sys.modules.keys()), end="")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == ""


def test_only_the_adapters_name_tensorrt():
    sources = [path for path in (ROOT / "plugins").rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    naming = {path.parent.name for path in sources if re.search(r'nvinfer1|#include "tensorrt/', path.read_text())}
    assert naming == {"tensorrt"}


def imports_between(folder, pattern):
    """For each part of `folder`, the other parts that its files name."""
    graph = defaultdict(set)
    for path in folder.rglob("*"):
        if path.suffix in (".py", ".h", ".cpp", ".cu", ".cuh"):
            part = path.relative_to(folder).parts[0].removesuffix(".py")
            graph[part] |= set(re.findall(pattern, path.read_text(), re.MULTILINE)) - {part}
    return graph


def test_the_library_includes_only_downwards():
    order = ["core", "kernels", "ops", "gradients", "capi", "tensorrt"]
    for part, included in imports_between(ROOT / "plugins", r'^#include "(\w+)/').items():
        assert included <= set(order[: order.index(part)]), part


def test_graph_imports_only_downwards():
    order = ["kinds", "edit", "nodes", "canonicalize", "guards", "folding", "inference"]
    order += ["standard", "rows", "batches", "int8", "fusing", "precision", "importing", "lowering", "pipeline"]
    folder = ROOT / "python/trtconv/graph"
    graph = imports_between(folder, r"^\s*from trtconv\.graph\.(\w+)")
    for part, lists in imports_between(folder, r"^\s*from trtconv\.graph import (\([^)]+|.+)").items():
        graph[part] |= set(re.findall(r"\w+", " ".join(lists)))
    assert graph["pipeline"] >= {"folding", "nodes"}
    for part in graph.keys() - {"__init__"}:
        assert graph[part] <= set(order[: order.index(part)]), part


@pytest.mark.parametrize("package", ["python/trtconv", "export/trtconv_torch"])
def test_a_packages_parts_import_each_other_without_a_cycle(package):
    name = Path(package).name
    graph = imports_between(ROOT / package, rf"^\s*from {name}\.(\w+)")
    for part, lists in imports_between(ROOT / package, rf"^\s*from {name} import ([\w, ]+)").items():
        graph[part] |= {word for text in lists for word in text.split(", ")} - {part}
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "folder", sorted(filter(Path.is_dir, (ROOT / "plugins/ops").iterdir())), ids=lambda folder: folder.name
)
def test_an_operator_needs_under_100_lines_besides_its_kernel(folder):
    """The contract is in a .cpp file, or follows the kernel in a .cu file."""
    (text,) = [text for text in map(Path.read_text, folder.glob("*.c*")) if "public Operator" in text]
    contract = text[text.index("public Operator") :] if re.search("__device__|__global__", text) else text
    assert len(contract.splitlines()) < 100


def test_only_one_folder_names_pytorch_s_private_parts():
    private = re.compile(
        r"\b(torch|aten)(\.\w+)*(\.| import )_(?!_)|"
        r"\.node\.(hint|expr|shape_env)|\._version\b|patch\.object\((torch|Tensor|Sym)"
    )
    sources = [path for path in (ROOT / "export/trtconv_torch").rglob("*.py") if path.parent.name != "internals"]
    assert [f"{path.name}: {found[0]}" for path in sources if (found := private.search(path.read_text()))] == []
