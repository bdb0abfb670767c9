"""These tests use TensorRT in their own process, and need no PyTorch."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _in_the_engine_python():
    if os.environ.get("TRTCONV_ENGINE_PYTHON"):
        pytest.skip("runs in TRTCONV_ENGINE_PYTHON")
