"""Each graph has a standard DeformConv, so ONNX Runtime computes it as it was written."""

import numpy as np
import onnx
import pytest

import trtconv
from tests.support import foreign, graphs
from tests.support.graphs import assert_same, onnx_runtime, ours

DCN = "TrtconvDeformConv"
WEIGHTS = {
    "w": (4, 4, 3, 3), "b": (4,), "beta": (4,), "variance": np.float32([0.5, 1, 2, 3]), "channel": (4, 1, 1),
    "row": (4,), "two": np.float32(2), "slope": np.float32([0.2]), "step": np.float32(0.25), "zero": np.int8(0),
    "hole": np.float32([1, 0, 1, 1]).reshape(4, 1, 1),
}  # fmt: skip
WEIGHTS |= {f"at{index}": np.array([index]) for index in (0, 1, 9, 18, 27)}
NORM = "BatchNormalization({}, b, beta, b, variance)"


def pair(source, result):
    return f"{result}q = QuantizeLinear({source}, step, zero) {result} = DequantizeLinear({result}q, step, zero)"


def converted(tmp_path, body, outputs="float[n,4,4,4] y"):
    """The node types after conversion, having checked the result."""
    inputs = "float[n,4,4,4] x, float[n,18,4,4] offset, float[n,27,4,4] t, float[n,4,4,4] skip, float[n,4,1,1] gate"
    source = graphs.write(tmp_path / "m.onnx", f"g ({inputs}) => ({outputs}) {{ {body} }}", 20, **WEIGHTS)
    once, twice, standard = (tmp_path / f"{name}.onnx" for name in ("once", "twice", "standard"))
    trtconv.convert(source, once)
    trtconv.convert(once, twice)
    trtconv.convert(once, standard, standard=True)
    assert once.read_bytes() == twice.read_bytes()
    onnx.checker.check_model(once, full_check=True)
    arrays = graphs.inputs_for(source)
    want = onnx_runtime(source, arrays)
    assert_same(ours(once, arrays), want)
    assert_same(onnx_runtime(standard, arrays), want)
    return [node.op_type for node in onnx.load(once).graph.node]


def after(tail):
    return f"d = DeformConv<pads=[1,1,1,1]>(x, w, offset, b) {tail}"


@pytest.mark.parametrize(
    ("tail", "left"),
    [
        (f"y = {NORM.format('d')}", []),
        (f"n = {NORM.format('d')} s = Add(skip, n) y = Relu(s)", []),
        ("m = Mul(channel, d) s = Sub(m, channel) q = Div(s, two) y = LeakyRelu<alpha=0.3>(q)", []),
        ("y = LeakyRelu(d)", []),
        ("y = PRelu(d, slope)", []),
        ("y = Gelu(d)", []),
        ("late = Neg(skip) y = Add(d, late)", ["Neg"]),
        ("y = PRelu(d, channel)", ["PRelu"]),
        ('y = Gelu<approximate="tanh">(d)', ["Gelu"]),
        ("y = Mul(d, row)", ["Mul"]),
        ("y = Sub(channel, d)", ["Sub"]),
        ("y = Add(d, gate)", ["Add"]),
        ("y = Add(d, d)", ["Add"]),
        ("q = Div(d, hole) y = Tanh(q)", ["Div", "Tanh"]),
        (f"r = Relu(d) y = {NORM.format('r')}", ["BatchNormalization"]),
        (f"s = Add(d, skip) y = {NORM.format('s')}", ["BatchNormalization"]),
        ("s = Add(d, skip) y = Add(s, x)", ["Add"]),
        ("r = Relu(d) y = Add(r, d)", ["Relu", "Add"]),
        (f"{pair('d', 'e')} y = Relu(e)", ["QuantizeLinear", "DequantizeLinear", "Relu"]),
        (f"{pair('skip', 'e')} y = Add(d, e)", ["QuantizeLinear", "DequantizeLinear", "Add"]),
    ],
)
def test_what_follows(tail, left, tmp_path):
    assert sorted(converted(tmp_path, after(tail))) == sorted([DCN, *left])


def test_an_output_is_not_folded_away(tmp_path):
    assert converted(tmp_path, after("y = Relu(d)"), "float[n,4,4,4] y, float[n,4,4,4] d") == [DCN, "Relu"]


CHUNKS = "p, q, r = Split<axis=1, num_outputs=3>(t)"
SLICES = "o = Slice(t, at0, at18, at1) r = Slice(t, at18, at27, at1)"


@pytest.mark.parametrize(
    ("head", "left"),
    [
        (f"{CHUNKS} o = Concat<axis=1>(p, q) m = Sigmoid(r)", []),
        (f"{CHUNKS} o = Concat<axis=-3>(p, q) s = Sigmoid(r) m = Mul(two, s)", []),
        (f"{SLICES} s = Sigmoid(r) u = Mul(s, two) m = Mul(u, slope)", []),
        (f"{SLICES} m = Identity(r)", []),
        (f"{CHUNKS} o = Concat<axis=1>(q, p) m = Sigmoid(r)", ["Split", "Concat"]),
        (f"{CHUNKS} o = Concat<axis=1>(q, r) m = Sigmoid(p)", ["Split", "Concat"]),
        (f"{CHUNKS} o = Identity(offset) m = Sigmoid(r)", ["Split"]),
        (f"{SLICES} u = Mul(r, two) m = Sigmoid(u)", ["Slice", "Slice", "Mul"]),
        (f"{SLICES} s = Sigmoid(r) m = Mul(s, row)", ["Slice", "Slice", "Sigmoid", "Mul"]),
        ("o = Slice(t, at0, at18, at1) r = Slice(t, at9, at18, at1) m = Sigmoid(r)", ["Slice", "Slice"]),
        (
            f"{SLICES} s = Sigmoid(r) {pair('s', 'm')}",
            ["Slice", "Slice", "Sigmoid", "QuantizeLinear", "DequantizeLinear"],
        ),
    ],
)
def test_offsets_and_mask(head, left, tmp_path):
    assert converted(tmp_path, f"{head} y = DeformConv<pads=[1,1,1,1]>(x, w, o, , m)") == [*left, DCN]


def test_quantised_file_keeps_its_pairs_and_has_our_node_in_fp16(tmp_path):
    source, target = tmp_path / "m.onnx", tmp_path / "fp16.onnx"
    inputs, want = foreign.quantised(source)
    assert_same(ours(source, inputs), [want], 1e-3)
    trtconv.convert(source, target, precision="fp16")
    nodes = onnx.load(target).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    assert [makers[name] for node in nodes if node.op_type == "Conv" for name in node.input] == ["DequantizeLinear"] * 4
    assert [makers[node.input[0]] for node in nodes if node.op_type == "DequantizeLinear"] == ["QuantizeLinear"] * 4
    (plugin,) = (node for node in nodes if node.op_type == DCN)
    assert onnx.helper.get_node_attr_value(plugin, "arithmetic") == b"fp16"
