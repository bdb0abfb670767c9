"""What a build makes of a transformer's tokens, and of its linear layers on TensorRT 8."""

import numpy as np
import pytest

import trtconv
from tests.support import graphs
from trtconv import converter
from trtconv.building import backend
from trtconv.graph import canonicalize, nodes, pipeline
from trtconv.graph.lowering import linear_layers, quirks
from trtconv.onnx_files.model_file import save_model
from trtconv.operators.arithmetic import MAP_TOKENS

LISTS = {"flat": [0, 8, -1], "rows": [0, -1, 8], "halves": [0, 4, -1]}
FLAT = "p = Reshape(a, flat) q = Reshape(b, flat) "
TURNED = "s = Transpose<perm=[0,2,1]>(p) t = Transpose<perm=[0,2,1]>(q) "
LAST = "p = Transpose<perm=ORDER>(a) q = Transpose<perm=ORDER>(b) s = Reshape(p, rows) t = Reshape(q, rows) "
JOINED = "y = Concat<axis=1>(s, t)"


def write(path, body, first="DeformConv(x, w, offset)"):
    levels = f"a = {first} b = Conv<strides=[2,2]>(a, w)"
    text = f"g (float[n,8,h,w] x, float[n,2,h,w] offset) => (float[] y) {{ {levels} {body} }}"
    return graphs.write(path, text, w=(8, 8, 1, 1), **LISTS)


def joined_maps(path, precision="fp16"):
    """The types of the nodes that make them."""
    model = converter.load_converted(path)
    pipeline.make_for_engine(model, pipeline.Settings(precision))
    return [x.producer().op_type for node, _ in nodes.our_nodes(model, MAP_TOKENS) for x in node.inputs]


@pytest.mark.parametrize(
    "body",
    [
        FLAT + TURNED + JOINED,
        FLAT + "c = Concat<axis=-1>(p, q) y = Transpose<perm=[0,2,1]>(c)",
        LAST.replace("ORDER", "[0,2,3,1]") + JOINED,
    ],
)
def test_maps_become_tokens_in_one_copy(body, tmp_path):
    assert joined_maps(write(tmp_path / "m.onnx", body)) == ["TrtconvDeformConv", "Conv"]


@pytest.mark.parametrize(
    "body",
    [
        FLAT.replace("flat", "halves") + TURNED + JOINED,
        FLAT + TURNED + "y = Concat<axis=0>(s, s)",
        FLAT + "y = Concat<axis=2>(p, q)",
        FLAT + "c = Concat<axis=2>(p, q) y = Transpose<perm=[2,0,1]>(c)",
        FLAT + TURNED + "u = Relu(t) y = Concat<axis=1>(s, u)",
        FLAT + TURNED + "y = Concat<axis=1>(s, t, s, t, s, t, s)",
        LAST.replace("ORDER", "[0,3,2,1]") + JOINED,
        "s = Reshape(a, rows) t = Reshape(b, rows) " + JOINED,
    ],
)
def test_other_joins_stay(body, tmp_path):
    assert not joined_maps(write(tmp_path / "m.onnx", body))


def test_fp32_maps_and_a_model_without_plugins_stay(tmp_path):
    assert not joined_maps(write(tmp_path / "m.onnx", FLAT + TURNED + JOINED), "fp32")
    assert not joined_maps(write(tmp_path / "m.onnx", FLAT + TURNED + JOINED, "Conv(x, w)"))


@pytest.mark.skipif(not backend.installed_modules(), reason="needs TensorRT in this Python")
def test_it_builds(tmp_path):
    shapes = {name: [(n, channels, 3 * n, 5) for n in (1, 2, 3)] for name, channels in (("x", 8), ("offset", 2))}
    trtconv.build(write(tmp_path / "m.onnx", FLAT + TURNED + JOINED), tmp_path / "m.engine", "fp16", shapes)
    assert MAP_TOKENS.node_type.encode() in (tmp_path / "m.engine").read_bytes()


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("m = MatMul(x, w) s = Add(b, m) y = Relu(s)", True),
        ("m = MatMul(x, w) s = Add(m, plane) y = Relu(s)", False),
        ("m = MatMul(x, stack) s = Add(m, b) y = Relu(s)", False),
        ("m = MatMul(x, w) s = Add(m, b) r = Relu(s) y = Add(r, s)", False),
        ("m = MatMul(x, w) s = Add(m, m) y = Relu(s)", False),
    ],
)
def test_tensorrt_8_gets_a_linear_layer_and_its_relu_as_a_convolution(body, fused, tmp_path):
    text, weights = f"g (float[n,3,4] x) => (float[] y) {{ {body} }}", {"plane": (3, 5), "stack": (2, 4, 5)}
    source, path = graphs.write(tmp_path / "m.onnx", text, w=(4, 5), b=(5,), **weights), tmp_path / "c.onnx"
    trtconv.convert(source, path, precision="fp32", tensorrt8=True)
    assert ("Conv" in graphs.op_types(path)) == fused
    feeds = graphs.inputs_for(source)
    np.testing.assert_allclose(*(graphs.onnx_runtime(each, feeds)[0] for each in (path, source)), atol=1e-5)


@pytest.mark.parametrize(
    ("precision", "second", "adopted"), [("fp16", "t", 2), ("fp32", "t", 0), ("fp16", "u", 0)], ids=str
)
def test_on_tensorrt_8_linear_layers_with_one_input_run_on_our_kernel(precision, second, adopted, tmp_path):
    text = f"""g (float[n,1,2,128] x, float[n,2,2,128] offset) => (float[] y) {{
        t = DeformConv(x, w, offset) u = Tanh(t) m = MatMul(t, v) p = Add(m, b) k = MatMul({second}, z) q = Add(c, k)
        y = Concat<axis=3>(p, q) }}"""
    weights = {"w": (3, 1, 1, 1), "v": (128, 128), "b": (128,), "z": (128, 136), "c": (136,)}
    path = graphs.write(tmp_path / "m.onnx", text, **weights)
    model, feeds = converter.load_converted(path), graphs.inputs_for(path)
    pipeline.make_for_engine(built := model.clone(), pipeline.Settings(precision, target=quirks.TRT8))
    assert [node.op_type for node in built.graph].count("MatMul") == 2 - adopted
    linear_layers.adopt_sibling_layers(model, ())
    canonicalize.finish(model)
    save_model(model, tmp_path / "c.onnx")
    graphs.assert_same(graphs.ours(tmp_path / "c.onnx", feeds), graphs.ours(path, feeds))
