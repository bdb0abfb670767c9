"""The key that a hit needs only a trace for."""

import os
import runpy
import subprocess
import sys

import pytest
import torch

from trtconv_torch.compiling.trace_digest import digest_of_trace
from trtconv_torch.exporting import exporter

SOURCE = """
import os, torch
LIMIT, TABLE = 9, torch.arange(4.0)
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last, self.fill = torch.nn.PReLU(), None, 0.0
        self.register_buffer("start", torch.ones(4), persistent=False)
    def forward(self, x):
        y = self.layer(x[: len(x) // 2 + 1]).clamp(min=self.fill) + TABLE
        self.last = x.sum(0) + (self.start if self.last is None else self.last * 0.5)
        return {"y": y + self.last if len(x) < LIMIT else -y}
"""


def digests(model):
    options = dict(kwargs={}, follow_example=False, check=True, numpy_inputs=())
    return exporter.trace(model, (torch.randn(2, 4),), {"x": [0]}, digest_of_trace, **options)[2]


def of_source(source, folder):
    (path := folder / "model.py").write_text(source)
    return digests(runpy.run_path(str(path))["Model"]())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    found = of_source(SOURCE, tmp_path_factory.mktemp("original"))
    assert len(set(found) - {None}) == 2  # One for each phase.
    return found


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 9,", "= 8,"),  # These three leave the example's results as they were.
        ("// 2 + 1", "// 3 + 2"),
        ("* 0.5", "* 0.25"),
        pytest.param("arange(4.0)", "arange(4.0).flip(0)", marks=pytest.mark.slow),
        pytest.param("ones(4)", "ones(4) * 2", marks=pytest.mark.slow),
        pytest.param("PReLU()", "PReLU(init=0.2)", marks=pytest.mark.slow),
        pytest.param("None, 0.0", "None, -0.0", marks=pytest.mark.slow),
        pytest.param('"y"', '"z"', marks=pytest.mark.slow),
    ],
)
def test_what_changes_it(original, old, new, tmp_path):
    assert SOURCE.count(old) == 1
    assert of_source(SOURCE.replace(old, new), tmp_path) != original


@pytest.mark.slow
def test_another_process_and_another_place_give_the_same(original, tmp_path):
    call = f"of_source('# Moved.\\n' + SOURCE, Path({str(tmp_path)!r}))"
    script = f"from pathlib import Path; from {__name__} import *; print({call})"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=environment) == f"{original}\n"


def test_an_operator_whose_code_the_trace_does_not_show_has_none():
    library = torch.library.Library("theirs_in_a_key", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.ops.theirs_in_a_key.twice(x)

    assert digests(Model()) == [None]
