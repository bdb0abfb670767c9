"""Imports BasicSR's real modules. Its `__init__` files, which import its whole training stack, are not run."""

import importlib
import importlib.util
import logging
import sys
import types
from pathlib import Path

import pytest


def load(name):
    if "basicsr" not in sys.modules:
        spec = importlib.util.find_spec("basicsr")
        if spec is None:
            pytest.skip("needs basicsr")
        for package in ("basicsr", "basicsr.archs", "basicsr.utils"):
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [str(Path(spec.origin).parents[1].joinpath(*package.split(".")))]
        sys.modules["basicsr.utils"].get_root_logger = logging.getLogger
    return importlib.import_module(f"basicsr.{name}")
