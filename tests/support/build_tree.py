"""The CMake build that the libraries under test came from."""

import re

import pytest

from trtconv import native


def build_tree():
    tree = native.library_path("trtconv").resolve().parents[1]
    if not (tree / "cmake_install.cmake").exists():
        pytest.skip("needs the libraries in their build tree")
    return tree


def build_settings(tree=None):
    cache = (tree or build_tree()) / "CMakeCache.txt"
    return dict(re.findall(r"^(\w+):\w+=(.*)$", cache.read_text(), re.MULTILINE))
