"""A random program with size-dependent code is right or refused at every shape."""

import collections
import os
import random

import numpy as np
import pytest
import torch

import trtconv
from tests.export.programs import Program, random_program, random_shape
from trtconv.runtime.loading import load_runnable
from trtconv_torch import export

ROUNDS = int(os.environ.get("TRTCONV_FUZZ_ROUNDS", "4"))
SEED = int(os.environ.get("TRTCONV_FUZZ_SEED", "0"))


def result_of(model, x):
    try:
        return model(x).numpy()
    except (RuntimeError, IndexError):
        return None


@pytest.mark.filterwarnings("ignore:the file is right only")
def test_right_or_refused(tmp_path):
    counts, wrong = collections.Counter(), []
    for seed in range(SEED, SEED + ROUNDS):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        model, steps = random_program(draw)
        while result_of(model, example := torch.randn(random_shape(draw))) is None:
            model, steps = random_program(draw)
        axes = draw.choice(([0], [2, 3], [0, 2, 3], [0, 2, 3]))
        try:
            report = export(model, (example,), tmp_path / "m.onnx", {"x": axes}, ["x"], check=seed % 4 != 3)
        except trtconv.Error as error:
            assert "fixes an axis" in str(error), (seed, steps, example.shape, axes)
            counts["exports refused"] += 1
            continue
        counts["exports with limits" if report.limits else "exports without limits"] += 1
        runnable = load_runnable(tmp_path / "m.onnx")
        np.testing.assert_allclose(runnable(x=example)["output"], model(example), atol=1e-3, rtol=1e-3)
        for _ in range(40):
            varied = draw.sample(axes, draw.randint(1, len(axes)))
            x = torch.randn(
                [size if axis in varied else example.shape[axis] for axis, size in enumerate(random_shape(draw))]
            )
            if (want := result_of(model, x)) is None:
                continue
            try:
                got = runnable(x=x)["output"]
            except trtconv.Error as error:
                counts["inputs refused" if "shape limits" in str(error) else "inputs that failed to run"] += 1
                continue
            counts["inputs run"] += 1
            if got.shape != want.shape or not np.allclose(got, want, atol=1e-3, rtol=1e-3):
                wrong.append((seed, steps, list(example.shape), list(x.shape)))
    print(dict(counts))
    assert not list({entry[0]: entry for entry in wrong}.values())
    assert counts["inputs run"]


@pytest.mark.filterwarnings("ignore:the file is right only")
def test_a_branch_on_one_small_size_is_a_limit(tmp_path):
    model = Program(lambda _, x: -x if x.shape[1] == 4 else x + 1)
    report = export(model, (torch.randn(2, 12),), tmp_path / "m.onnx", {"x": [1]}, ["x"], check=False)
    assert [size for size in range(1, 20) if not all(limit.holds({"x": (2, size)}) for limit in report.limits)] == [4]
