"""BEV pooling as a running engine, held against NumPy."""

import numpy as np
import onnx
import pytest

import trtconv
from tests.support import lifting
from tests.support.graphs import assert_same
from tests.support.row_programs import INT32, Graph

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_a_fixed_calibration_and_one_that_is_an_input(precision, tolerance, tmp_path):
    g, fixed = Graph(), lifting.calibration()
    outputs = [lifting.splatted(g, lifting.lifted(g), cells) for cells in (fixed, "cells")]
    path = g.save(tmp_path / "m.onnx", lifting.PORTS | {"cells": (INT32, [lifting.POINTS])}, outputs)
    trtconv.build(path, tmp_path / "m.engine", precision)
    engine, names = trtconv.Engine(tmp_path / "m.engine"), [port.name for port in onnx.load(path).graph.output]
    for seed, cells in enumerate([lifting.calibration(1), np.full_like(fixed, -1), np.full_like(fixed, 7)]):
        frame = lifting.frame(seed)
        want = [lifting.by_numpy(**frame, cells=each) for each in (fixed, cells)]
        assert_same(list(map(engine(**frame, cells=cells).get, names)), want, tolerance)
