"""A host that runs none of our Python gets the same protection, also from an earlier release's export."""

import re

import numpy as np
import pytest

import trtconv
from tests.stored.add_models import CAPACITY, MODELS, SHAPES, cloud
from tests.support import bare_host, graphs
from tests.support.graphs import assert_same
from trtconv import limits
from trtconv.building.backend import get_backend
from trtconv.cli import summary
from trtconv.onnx_files.model_file import load_model, save_model

pytestmark = pytest.mark.gpu


def built(source, folder, shapes, precision="fp16", **options):
    trtconv.convert(source, folder / "c.onnx", precision=precision, tensorrt8=get_backend().is_8, **options)
    return bare_host.build(folder / "c.onnx", shapes)


def test_a_size_beyond_a_limit_is_refused_by_name(tmp_path):
    plan, arrays = built(MODELS / "limited.onnx", tmp_path, SHAPES["limited"]), np.load(MODELS / "limited.arrays.npz")
    assert b"TrtconvDeformConvPack" in plan and b"TrtconvGroup" in plan
    assert_same([bare_host.run(plan, {"x": arrays["x"]})["output"]], [arrays["output"]], 5e-3)
    for rows in (5, 7, 30):
        with pytest.raises(bare_host.Refused, match=re.escape("x.shape[2] % 4 == 0")):
            bare_host.run(plan, {"x": np.ones((1, 64, rows, 5), np.float32)})


def test_tensorrt_8_holds_layers_in_fp32_with_the_printed_options(tmp_path):
    text = """g (float[1,16,8,8] x, float[1,2,8,8] still) => (float[1,16,8,8] y) {
        a = DeformConv(x, w, still) ["far"] b = Sub(far, a) ["back"] c = Sub(far, b) y = DeformConv(c, w, still) }"""
    weights = {"w": np.eye(16, dtype=np.float32)[..., None, None], "far": np.full((16, 1, 1), 4096, np.float32)}
    source, converted = graphs.write(tmp_path / "m.onnx", text, **weights), tmp_path / "c.onnx"
    trtconv.convert(source, converted, precision="fp16", keep_fp32=["far", "back"], tensorrt8=get_backend().is_8)
    named = summary.trtexec_8_options(load_model(converted))[-1].partition("=")[2] * get_backend().is_8
    inputs = graphs.random_arrays(x=(1, 16, 8, 8), still=np.zeros((1, 2, 8, 8), np.float32))
    assert_same([bare_host.run(bare_host.build(converted, layer_precisions=named), inputs)["y"]], [inputs["x"]], 2e-3)


@pytest.mark.parametrize("body", ["y = Reshape(x, flat)", "s = Shape(x) y = Cast<to=1>(s)"])
def test_every_limit_holds_whatever_reads_the_input(body, tmp_path):
    height, width = ("size", "x", 0), ("size", "x", 1)
    found = [
        limits.Limit(("or", ("!=", ("//", ("+", height, -9), 4), -1), ("not", ("<", ("abs", width), 7)))),
        limits.Limit(("<=", ("min", height, 11), ("max", ("*", width, 3), 2))),
        limits.Limit(("!=", ("%", height, width), 3)),
        limits.Limit(("!=", ("trunc", ("*", height, 0.7)), 6)),
    ]
    model = load_model(graphs.write(tmp_path / "m.onnx", f"g (float[h,w] x) => (float[n] y) {{ {body} }}", flat=[-1]))
    limits.record(model, found)
    save_model(model, tmp_path / "m.onnx")
    plan = built(tmp_path / "m.onnx", tmp_path, {"x": [(1, 1), (10, 8), (12, 12)]}, "fp32")
    for shape in ((rows, columns) for rows in range(1, 13) for columns in range(1, 13, 3)):
        try:
            ran = bool(bare_host.run(plan, {"x": np.ones(shape, np.float32)}))
        except bare_host.Refused:
            ran = False
        assert ran == all(limit.holds({"x": shape}) for limit in found), shape


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_overflow_is_not_a_result_and_padding_is_zero(precision, tmp_path):
    plan = built(MODELS / "sparse.onnx", tmp_path, SHAPES["sparse"], precision, capacity=CAPACITY)
    arrays = np.load(MODELS / "sparse.arrays.npz")
    good = {name: arrays[name] for name in SHAPES["sparse"]}
    for inputs in (cloud(200), cloud(20, frames=3)):
        got = bare_host.run(plan, inputs)
        assert any(flag.item() for name, flag in got.items() if name.endswith("__overflow"))
        assert np.isnan(got["rows"]).all() and np.isnan(got["grid"]).all() and (got["sites"] == 1 - 2**31).all()
    got = bare_host.run(plan, good)
    count = got["rows__count"].item()
    assert 0 < count < CAPACITY and not got["rows"][count:].any() and not got["sites"][count:].any()
    real = [got["rows"][:count], got["sites"][:count], got["grid"]]
    assert_same(real, [arrays[name] for name in ("rows", "sites", "grid")], 5e-3)
    with pytest.raises(bare_host.Refused):
        bare_host.run(plan, good | {"features": good["features"][:12]})
