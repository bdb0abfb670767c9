import functools
from types import SimpleNamespace

import pytest

import trtconv
from tests.int8 import models


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    """Gives a trained model of a kind, its file, and that file with Q/DQ pairs."""

    @functools.cache
    def make(kind):
        folder, model = tmp_path_factory.mktemp(kind.__name__), models.trained(kind)
        floats, int8 = models.export(model, folder / "floats.onnx"), folder / "int8.onnx"
        trtconv.quantize(floats, models.feeds(kind, 4), int8, cpu=True)
        return SimpleNamespace(model=model, floats=floats, int8=int8)

    return make


@pytest.fixture(params=[models.Deformable, models.Sparse])
def kind(request):
    return request.param
