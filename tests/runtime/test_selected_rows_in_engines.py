"""Selections, long sorts and bit operations as running engines, held against NumPy."""

import numpy as np
import pytest

import trtconv
from tests.support.row_programs import FLOAT, INT32, INT64, Graph

pytestmark = pytest.mark.gpu
PROFILE = {"x": ((1, 4), (500, 4), (20000, 4))}


def engine_of(g, outputs, tmp_path):
    path = g.save(tmp_path / "m.onnx", {"x": (FLOAT, ["n", 4])}, outputs)
    trtconv.build(path, tmp_path / "m.engine", "fp32", PROFILE)
    return trtconv.Engine(tmp_path / "m.engine")


def test_an_empty_a_small_and_a_full_selection(tmp_path):
    g = Graph()
    kept = g.kept("x", least=0.0)
    best = g("TopK", g.column(kept, 1), g("Min", g.rows(kept), [100]), outputs=2)[1]
    engine = engine_of(g, [g("Concat", g("Gather", kept, best), kept, axis=0)], tmp_path)
    for shift in (-9, -3, 9, -9):
        x = np.random.default_rng(0).standard_normal((5000, 4), np.float32) + np.float32([shift, 0, 0, 0])
        rows = x[x[:, 0] > 0]
        want = np.concatenate([rows[np.argsort(-rows[:, 1], kind="stable")[:100]], rows])
        np.testing.assert_array_equal(next(iter(engine(x=x).values())), want)


def test_a_long_sort_and_a_code(tmp_path):
    g = Graph()
    order = g("TopK", g.column("x"), g.rows("x"), outputs=2, largest=0)[1]
    cells = g("Cast", g.column("x", 1), to=INT64)
    code = g("BitwiseXor", g("Mul", g("BitwiseAnd", cells, 0xFF0F), 2**12), cells)
    keys = g("BitwiseXor", g("Mul", code, 2**30 + 1), g("Gather", g("Mul", cells, -(2**45)), order))
    by_keys = g("TopK", keys, g.rows("x"), outputs=2, largest=0)[1]
    engine = engine_of(g, [g("Cast", each, to=INT32) for each in (order, code, by_keys)], tmp_path)
    x = np.random.default_rng(0).standard_normal((20000, 4), np.float32) * 1000
    got, cells = [found for _, found in sorted(engine(x=x).items())], x[:, 1].astype(np.int64)
    np.testing.assert_array_equal(got[0], np.argsort(x[:, 0], kind="stable"))
    np.testing.assert_array_equal(got[1], (cells & 0xFF0F) << 12 ^ cells)
    keys = got[1].astype(np.int64) * (2**30 + 1) ^ cells[got[0]] * -(2**45)
    np.testing.assert_array_equal(got[2], np.argsort(keys, kind="stable"))
