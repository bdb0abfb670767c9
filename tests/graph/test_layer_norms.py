"""Which norms of a model with plugins run on our kernels."""

import numpy as np
import pytest

from tests.support import graphs
from trtconv import converter
from trtconv.graph import edit, nodes, pipeline
from trtconv.graph.lowering import quirks
from trtconv.independence.proof import batch_obstacle
from trtconv.operators.arithmetic import LAYER_NORM

WEIGHTS = {"w": (8, 8, 1, 1), "scale": (8,), "bias": (8,), "plane": (5, 8)}


def write(path, body, first="DeformConv(x, w, offset)"):
    text = f"g (float[n,8,5,8] x, float[n,2,5,8] offset) => (float[] y) {{ d = {first} t = Tanh(d) {body} }}"
    return graphs.write(path, text, 20, **WEIGHTS)


def norms_of(path, precision="fp16", target=quirks.TRT8, **settings):
    model = converter.load_converted(path)
    pipeline.make_for_engine(model, pipeline.Settings(precision, target=target, **settings))
    assert target != quirks.TRT8 or not list(edit.walk(model, "LayerNormalization"))
    assert batch_obstacle(model, 2) is None
    return [node for node, _ in nodes.our_nodes(model, LAYER_NORM)]


@pytest.mark.parametrize(
    ("body", "ports"),
    [
        ("y = LayerNormalization<epsilon=0.5>(t, scale)", ["input", "scale"]),
        ("s = Add(t, x) y = LayerNormalization<epsilon=0.5>(s, scale, bias)", ["input", "scale", "bias", "residual"]),
        ("s = Add(t, plane) y = LayerNormalization<axis=3, epsilon=0.5>(s, scale)", ["input", "scale"]),
        ("s = Add(t, x) u = LayerNormalization<epsilon=0.5>(s, scale) y = Add(u, s)", ["input", "scale"]),
    ],
    ids=["plain", "residual", "broadcast", "sum that is read again"],
)
def test_tensorrt_8_gets_a_plugin(body, ports, tmp_path):
    (norm,) = norms_of(write(tmp_path / "m.onnx", body), "fp32")
    inputs = nodes.plugin_inputs(norm)
    assert list(inputs) == ports and edit.attributes_of(norm)["epsilon"] == 0.5
    for port in {"scale", "bias"}.intersection(ports):
        np.testing.assert_array_equal(edit.constant(inputs[port]), graphs.random_arrays(**WEIGHTS)[port])


@pytest.mark.parametrize(("keep_fp32", "arithmetic"), [((), "fp16"), (("norm",), "fp32")])
def test_it_has_the_precision_of_its_layer(keep_fp32, arithmetic, tmp_path):
    path = write(tmp_path / "m.onnx", 's = Add(t, d) ["norm"] y = LayerNormalization(s, scale, bias)')
    (norm,) = norms_of(path, keep_fp32=keep_fp32)
    assert (norm.name, edit.attributes_of(norm)["arithmetic"]) == ("norm", arithmetic)


def test_other_norms_and_other_tensorrts_get_none(tmp_path):
    path, plain = tmp_path / "m.onnx", "y = LayerNormalization(t, scale)"
    assert not norms_of(write(path, plain), target=quirks.ANY)
    assert not norms_of(write(path, plain, first="Conv(x, w)"))
    assert not norms_of(write(path, "y = LayerNormalization<axis=2>(t, plane)"))
    assert not norms_of(write(path, "y = LayerNormalization(t, x)"))
    assert not norms_of(write(path, "y = LayerNormalization(t, plane)"))


@pytest.mark.parametrize(("first", "adopted"), [("DeformConv(x, w, offset)", True), ("Conv(x, w)", False)])
def test_an_image_s_norm_is_a_plugin_only_beside_others(first, adopted, tmp_path):
    path = write(tmp_path / "m.onnx", "u = InstanceNormalization(t, scale, bias) y = Relu(u)", first)
    converter.convert(path, tmp_path / "c.onnx")
    assert ("TrtconvGroupNorm" in graphs.op_types(tmp_path / "c.onnx")) == adopted
    feeds = graphs.inputs_for(path)
    graphs.assert_same(graphs.ours(tmp_path / "c.onnx", feeds), graphs.onnx_runtime(path, feeds))
