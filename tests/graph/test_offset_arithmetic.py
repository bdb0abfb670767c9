"""The arithmetic on offsets becomes one pass, which gives what its nodes gave."""

import itertools
import os
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import trtconv
from tests.support import graphs
from tests.support.arithmetic import channel_arithmetic
from trtconv import converter, limits
from trtconv.building import backend
from trtconv.graph import canonicalize, guards, nodes, pipeline
from trtconv.graph.fusing.offset_arithmetic import fuse_offset_arithmetic
from trtconv.independence.proof import batch_obstacle
from trtconv.operators.arithmetic import CHANNEL_ARITHMETIC

PASS = CHANNEL_ARITHMETIC.node_type
LISTS = {
    "thirds": [4, 4, 4], "halves": [4, 4], "parts": [8, 4], "last": [-1], "before": [-99], "zero": [0], "one": [1],
    "two": [2], "three": [3], "eight": [8], "twice": [1, 2, 1, 1], "four_times": [1, 4, 1, 1], "swap": [1, 0],
    "pairs": [0, 4, 2, 5, 5], "flat": [0, 8, 5, 5], "rows": [4, 3, 2, 1, 0], "turned": [0, 5, 5, 8],
    "evens": [0, 2, 4, 6], "even_rows": [[0], [2], [4], [-2]], "one_row_twice": [[1], [3], [5], [-3]],
}  # fmt: skip
NUMBERS = {"ten": np.float32(10), "low": np.float32(-0.5), "by_channel": (8, 1, 1), "by_column": (5,)}
# As in BasicVSR++.
FLOW_GUIDED = """
    a, b, m = Split<axis=1>(s, thirds) both = Concat<axis=1>(a, b) t = Tanh(both) bounded = Mul(ten, t)
    near, far = Split<axis=1>(bounded, halves) mask = Sigmoid(m)
    f = Slice(flow, last, before, one, last) fs = Tile(f, twice) g = Slice(other, last, before, one, last)
    gs = Tile(g, twice) first = Add(near, fs) second = Add(far, gs) offset = Concat<axis=1>(first, second)
"""
SPLIT = "o, mask = Split<axis=1>(s, parts) "
# PyTorch indexes and assigns channels on the first axis.
FIRST, BACK = "c = Transpose<perm=[1,0,2,3]>(o) ", "Transpose<perm=[1,0,2,3]>(d)"


class TrtconvChannelArithmetic(OpRun):
    op_domain = "trtconv"

    def _run(self, *inputs, **_):
        return (channel_arithmetic(*inputs),)


def convolution(path, body, size="5,5"):
    """`body` makes `offset` and `mask` of `s`, the 12 channels of a convolution."""
    inputs = ", ".join(f"float[n,{count},{size}] {name}" for name, count in (("x", 4), ("flow", 2), ("other", 2)))
    layer = "y = DeformConv<offset_group=4>(x, w, offset, , mask)"
    text = f"g ({inputs}) => (float[] y) {{ s = Conv(x, v) {body} {layer} }}"
    return graphs.write(path, text, v=(12, 4, 1, 1), w=(3, 4, 1, 1), **LISTS, **NUMBERS)


def positions(model, feeds):
    """What its last layer gets as offsets, and then as its mask, in FP32."""
    copy = model.clone()
    *_, (layer, _) = nodes.our_nodes(copy)
    copy.graph.outputs[:] = [x for port, x in nodes.plugin_inputs(layer).items() if port in ("offset", "locations")]
    if len(layer.attributes.get_ints("strides", ())) == 2 and "weight" in nodes.plugin_inputs(layer):
        copy.graph.outputs.extend(x for port, x in nodes.plugin_inputs(layer).items() if port == "mask")
    canonicalize.finish(copy)
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(ir.to_proto(copy), new_ops=[TrtconvChannelArithmetic]).run(None, feeds)
    return np.concatenate(results, 1, dtype=np.float32)


def fused(path, precision="fp16"):
    """The types of the nodes, having checked that the layer gets the same numbers."""
    model, passes = converter.load_converted(path), pipeline.engine_passes(pipeline.Settings(precision), False)
    pipeline.run(model, itertools.takewhile(lambda step: step is not fuse_offset_arithmetic, passes))
    want = positions(model, feeds := graphs.inputs_for(path))
    fuse_offset_arithmetic(model)
    np.testing.assert_allclose(positions(model, feeds), want, rtol=1e-5, atol=1e-6)
    for node, _ in nodes.our_nodes(model):
        assert [int(x.dtype) for x in node.inputs] == list(filter(None, node.attributes.get_ints("input_types")))
    onnx.checker.check_model(ir.to_proto(model))
    return [node.op_type for node in model.graph if node.op_type != "Cast"]


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    "body",
    [
        FLOW_GUIDED,
        SPLIT + "offset = Clip(o, low, ten)",
        SPLIT + "capped = Clip(o, , ten) offset = Max(low, capped)",
        SPLIT + "scaled = Div(o, ten) offset = Sub(by_channel, scaled)",
        SPLIT + "g = Sigmoid(o) n = Neg(g) e = Exp(n) a = Abs(e) r = Reciprocal(a) offset = Div(ten, r)",
        SPLIT + "f = Gather<axis=1>(flow, swap) fs = Concat<axis=1>(f, f, flow, other) offset = Sub(fs, o)",
        SPLIT + "p = Reshape(o, pairs) f = Unsqueeze(flow, one) sum = Add(p, f) offset = Reshape(sum, flat)",
        SPLIT + "p = Reshape(o, pairs) q = Transpose<perm=[0,2,1,3,4]>(p) t = Tanh(q) offset = Reshape(t, flat)",
        SPLIT + FIRST + "e = Gather(c, evens) t = Tanh(e) d = ScatterND(c, even_rows, t) offset = " + BACK,
        SPLIT + "gate = Slice(s, last, eight, one, last) g = Slice(gate, zero, one, one) offset = Mul(g, o)",
    ],
)
def test_the_usual_spellings_take_one_pass(body, precision, tmp_path):
    assert fused(convolution(tmp_path / "m.onnx", body), precision) == ["Conv", PASS, "TrtconvDeformConv"]


def test_the_image_may_have_any_size(tmp_path):
    assert fused(convolution(tmp_path / "m.onnx", FLOW_GUIDED, "h,w")) == ["Conv", PASS, "TrtconvDeformConv"]


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        ("u = Slice(o, last, before, two, last)", "Slice"),
        ("u = Gather<axis=3>(o, rows)", "Gather"),
        ("u = Transpose<perm=[0,1,3,2]>(o)", "Transpose"),
        ("l = Reshape(o, turned) u = Transpose<perm=[0,3,1,2]>(l)", "Transpose"),
        ("u = Mul(o, by_column)", "Mul"),
        ("mean = GlobalAveragePool(o) u = Sub(o, mean)", "Sub"),
        ("u = Softmax<axis=1>(o)", "Softmax"),
        ("p = Reshape(o, pairs) q = Softmax<axis=1>(p) u = Reshape(q, flat)", "Reshape"),
        ("u = Floor(o)", "Floor"),
        (FIRST + "e = Gather(c, evens) d = ScatterND(c, one_row_twice, e) u = " + BACK, "ScatterND"),
        ("c = Transpose<perm=[0,2,1,3]>(o) d = Gather<axis=1>(c, rows) u = Transpose<perm=[0,2,1,3]>(d)", "Gather"),
    ],
)
def test_a_node_that_mixes_pixels_or_is_unknown_stays(step, kept, tmp_path):
    body = f"{SPLIT} {step} fs = Tile(flow, four_times) offset = Add(u, fs)"
    kinds = fused(convolution(tmp_path / "m.onnx", body))
    assert kept in kinds and PASS in kinds and "Tile" not in kinds


def test_offsets_without_arithmetic_stay_in_half_precision(tmp_path):
    body = "mask, a, b = Split<axis=1>(s, thirds) offset = Concat<axis=1>(a, b)"
    assert PASS not in fused(convolution(tmp_path / "m.onnx", body))


def test_a_long_chain_and_many_sources_are_cut(tmp_path):
    chain = " ".join(f"o{i + 1} = {'Tanh' if i % 2 else 'Neg'}(o{i})" for i in range(100))
    fused(convolution(tmp_path / "m.onnx", f"o0, mask = Split<axis=1>(s, parts) {chain} offset = Neg(o100)"))
    flows = " ".join(f"f{i} = {op}(flow)" for i, op in enumerate(("Sin", "Cos", "Floor", "Ceil")))
    assert PASS not in fused(
        convolution(tmp_path / "m.onnx", f"{SPLIT} {flows} fs = Concat<axis=1>(f0, f1, f2, f3) offset = Add(o, fs)")
    )


def test_a_flow_keeps_the_guard_of_its_shape_limit(tmp_path):
    model = converter.load_converted(convolution(tmp_path / "m.onnx", FLOW_GUIDED, "h,w"))
    limits.record(model, [limits.Limit(("<", ("size", "flow", 2), 9))])
    for _ in range(2):
        pipeline.make_for_engine(model, pipeline.Settings("fp16"))
        assert [node.op_type for node in model.graph].count(PASS) == sum(map(guards.is_limit, model.graph)) == 1


def random_step(pick, a, b):
    """It gives eight channels."""
    return pick.choice(
        [
            f"{pick.choice(['Add', 'Sub', 'Mul', 'Max', 'Min'])}({a}, {b})",
            f"{pick.choice(['Add', 'Sub', 'Mul', 'Max'])}({', '.join(pick.sample([a, pick.choice([*NUMBERS])], 2))})",
            f"{pick.choice(['Tanh', 'Sigmoid', 'Neg', 'Abs', 'Relu', 'Sin'])}({a})",
            f"Slice({a}, last, before, {pick.choice(['zero', 'one', 'one', 'three'])}, last)",
            f"Clip({a}, low)",
            f"Tile({pick.choice(['flow', 'other'])}, four_times)",
        ]
    )


def test_random_steps(tmp_path):
    first, passes = int(os.environ.get("TRTCONV_FUZZ_SEED", 0)), 0
    for seed in range(first, first + int(os.environ.get("TRTCONV_FUZZ_ROUNDS", 8))):
        pick, names, body = random.Random(seed), ["o"], SPLIT
        for number in range(7):
            body += f"t{number} = {random_step(pick, names[-1], pick.choice(names))} "
            names.append(f"t{number}")
        passes += PASS in fused(convolution(tmp_path / "m.onnx", body + "offset = Add(t6, o)"))
    assert passes


ATTENTION = """g (float[n,6,8] q, float[n,12,2,4] value, float[n,6,2,3] weights) => (float[] y) {
    product = MatMul(q, v) s = Add(product, b) BODY locations = Reshape(o, shape)
    y = trtconv.TrtconvDeformAttention<points_per_level=[3]>(value, sizes, zero, locations, weights)
}"""
SAMPLING = """g (float[n,h,w,8] x) => (float[] y) {
    product = MatMul(x, v) s = Add(product, b) BODY mask = MatMul(x, u)
    y = trtconv.TrtconvDeformSample<kernel_shape=[1,1], group=2>(x, o, mask)
}"""


def on_rows(path, text, body):
    count = 12 if text is ATTENTION else 4
    lists = {"shape": [0, 6, 2, 3, 2], "sizes": [[3, 4]], "zero": [0], "last": [-1], "before": [-99]}
    return graphs.write(path, text.replace("BODY", body), v=(8, count), b=(count,), u=(8, 2), **lists, **NUMBERS)


@pytest.mark.parametrize("text", [ATTENTION, SAMPLING], ids=["attention", "sampling"])
def test_offsets_with_the_channels_last(text, tmp_path):
    body = "t = Tanh(s) f = Slice(t, last, before, last, last) o = Mul(f, ten)"
    kinds = fused(on_rows(tmp_path / "m.onnx", text, body))
    assert PASS in kinds and "Add" in kinds and {"Tanh", "Slice", "Mul"}.isdisjoint(kinds)
    assert PASS not in fused(on_rows(tmp_path / "m.onnx", text, "o = Identity(s)"), "fp32")


@pytest.mark.skipif(not backend.installed_modules(), reason="needs TensorRT in this Python")
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_it_builds_and_keeps_requests_apart(precision, tmp_path):
    images = {name: [(n, c, n, 7) for n in (1, 2, 3)] for name, c in (("x", 4), ("flow", 2), ("other", 2))}
    for path, shapes in (
        (convolution(tmp_path / "a.onnx", FLOW_GUIDED, "h,w"), images),
        (
            on_rows(tmp_path / "b.onnx", SAMPLING, "f = Slice(s, last, before, last, last) o = Tanh(f)"),
            {"x": [(n, n, 7, 8) for n in (1, 2, 3)]},
        ),
    ):
        trtconv.convert(path, tmp_path / "c.onnx", precision=precision)
        assert batch_obstacle(ir.load(tmp_path / "c.onnx"), 3) is None
        trtconv.build(tmp_path / "c.onnx", tmp_path / "m.engine", shapes=shapes)
        assert PASS.encode() in (tmp_path / "m.engine").read_bytes()
