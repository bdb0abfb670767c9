"""BasicSR's real modules."""

import pytest

from benchmarks.restoration import import_basicsr


def load(name):
    try:
        return import_basicsr(name)
    except ModuleNotFoundError as error:
        if error.name != "basicsr":
            raise
        pytest.skip("needs basicsr")
