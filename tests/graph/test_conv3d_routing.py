import math

import numpy as np
import onnx
import pytest

import trtconv
from tests.support import graphs
from trtconv import converter
from trtconv.building import conv_choice
from trtconv.graph import canonicalize
from trtconv.graph.fusing import padding
from trtconv.runtime.cpu import CpuModel

WEIGHTS = {
    "thin": (8, 1, 3, 3, 3),
    "deep": (8, 1, 3, 3, 3),
    "dense": (8, 8, 2, 3, 3),
    "up": (8, 6, 2, 2, 2),
    "b": (8,),
    "s": (8,),
}
TEXT = """g (float[n,1,4,6,5] x) => (float[n,6,4,12,10] y) {
    padded = Pad(x, amounts)
    ["thin"] t = Conv(padded, thin, b)
    normed = InstanceNormalization(t, s, b)
    active = LeakyRelu <alpha = 0.2> (normed)
    ["deep"] d = Conv <group = 8, auto_pad = "SAME_UPPER"> (active, deep)
    sum = Add(d, active)
    ["dense"] e = Conv <strides = [2, 1, 1], auto_pad = "SAME_LOWER"> (sum, dense)
    ["up"] y = ConvTranspose <strides = [2, 2, 2]> (e, up)
}"""


def plugins(path):
    return [node.name for node in onnx.load(path).graph.node if node.op_type.startswith("TrtconvConv")]


def test_layers_turn_either_way_and_give_the_same_result(tmp_path):
    source = graphs.write(tmp_path / "m.onnx", TEXT, amounts=np.array([0, 0, 2, 1, 1, 0, 0, 0, 1, 1]), **WEIGHTS)
    inputs = graphs.inputs_for(source)
    want, path = graphs.onnx_runtime(source, inputs), tmp_path / "turned.onnx"
    everything = ["thin", "deep", "dense", "up"]
    for mode, expected in (
        ("auto", everything[:2]),
        ("plugin", everything),
        ("keep", everything),
        ("native", []),
        ("plugin", everything),
        ("auto", everything[:2]),
    ):
        trtconv.convert(source, path, conv3d=mode)
        source = path
        assert plugins(path) == expected
        assert "Pad" not in graphs.op_types(path)
        assert ("TrtconvGroupNorm" in graphs.op_types(path)) == (mode != "native")
        graphs.assert_same(graphs.ours(path, inputs), want)


def test_a_folded_batch_norm_comes_back_as_one(tmp_path):
    text = """g (float[n,1,4,6,5] x) => (float[n,8,2,4,3] y) {
        t = Conv(x, thin, b)
        normed = BatchNormalization(t, s, b, b, variance)
        y = Relu(normed)
    }"""
    source = graphs.write(tmp_path / "m.onnx", text, variance=np.linspace(0.5, 2, 8, dtype=np.float32), **WEIGHTS)
    inputs, path = graphs.inputs_for(source), tmp_path / "turned.onnx"
    trtconv.convert(source, path, conv3d="plugin")
    for mode, expected in (("native", ["Conv", "BatchNormalization", "Relu"]), ("plugin", ["TrtconvConv"])):
        trtconv.convert(path, path, conv3d=mode)
        assert [node.op_type for node in onnx.load(path).graph.node] == expected
        graphs.assert_same(graphs.ours(path, inputs), graphs.onnx_runtime(source, inputs))


@pytest.mark.parametrize(
    ("plugin", "native", "expected"),
    [(8, 10, ["thin", "deep", "dense", "up"]), (9.5, 10, []), (math.inf, 10, []), (8, math.inf, ["thin", "deep"])],
)
def test_a_plugin_must_win_clearly_and_a_slow_build_is_no_loss(plugin, native, expected, tmp_path):
    source = graphs.write(tmp_path / "m.onnx", TEXT, amounts=np.array([0, 0, 2, 1, 1, 0, 0, 0, 1, 1]), **WEIGHTS)
    layers = [node for node in converter.load_converted(source, "plugin").graph if "Conv" in node.op_type]
    assert [node.name for node in layers if conv_choice.plugin_wins(node, plugin, native)] == expected


@pytest.mark.parametrize("pad", ['Pad <mode = "edge"> (x, amounts)', "Pad(x, amounts, one)"])
def test_other_padding_is_not_folded(pad, tmp_path):
    text = f"g (float[1,1,4,6,5] x) => (float[1,8,4,4,3] y) {{ p = {pad} y = Conv(p, thin) }}"
    path = graphs.write(
        tmp_path / "m.onnx",
        text,
        amounts=np.array([0, 0, 2, 0, 0, 0, 0, 0, 0, 0]),
        one=np.float32(1),
        thin=WEIGHTS["thin"],
    )
    trtconv.convert(path, tmp_path / "c.onnx")
    assert graphs.op_types(tmp_path / "c.onnx") == ["Pad", "TrtconvConv"]
    graphs.assert_same(
        graphs.ours(tmp_path / "c.onnx", graphs.inputs_for(path)), graphs.onnx_runtime(path, graphs.inputs_for(path))
    )


@pytest.mark.parametrize(("group", "expected"), [(4, "TrtconvConvTranspose"), (1, "ConvTranspose")])
def test_in_2d_only_depthwise_transposed_layers_are_taken(group, expected, tmp_path):
    text = "g (float[1,4,5,6] x) => (float[1,4,12,14] y) "
    text += f"{{ y = ConvTranspose <group = {group}, strides = [2, 2]> (x, w) }}"
    trtconv.convert(
        graphs.write(tmp_path / "m.onnx", text, w=(4, 4 // group, 4, 4)), tmp_path / "c.onnx", conv3d="plugin"
    )
    assert graphs.op_types(tmp_path / "c.onnx") == [expected]


def test_an_unknown_mode_is_refused(tmp_path):
    with pytest.raises(trtconv.Error, match="conv3d is 'fast'"):
        trtconv.convert(tmp_path / "m.onnx", tmp_path / "c.onnx", conv3d="fast")


# As in MedNeXt's decoder.
UP = """g (float[n,8,3,4,5] x, float[n,8,4,6,7] skip) => (float[n,8,4,6,7] y) {{
    a = Conv <group = 8, pads = [1,1,1,1,1,1]> (x, deep)
    padded = Pad(a, amounts)
    other = {other}
    ["inner"] sum = Add(padded, other)
    ["outer"] y = Add(skip, sum)
}}"""
UP_WEIGHTS = dict(
    deep=WEIGHTS["deep"],
    amounts=np.array([0, 0, 1, 2, 1, 0, 0, 0, 0, 1]),
    shifted=np.array([0, 0, 0, 2, 1, 0, 0, 1, 0, 1]),
    one=np.float32(1),
    narrow=(1, 1, 3, 4, 5),
)


@pytest.mark.parametrize(
    ("other", "mode", "expected"),
    [
        ("Pad(x, amounts)", "auto", ["TrtconvConv", "TrtconvConv"]),
        ("Pad(x, amounts)", "native", ["Conv", "Add", "Pad", "Add"]),
        ("Pad(x, shifted)", "auto", ["TrtconvConv", "Pad", "TrtconvConv", "Add"]),
        ("Pad(x, amounts, one)", "auto", ["TrtconvConv", "Pad", "TrtconvConv", "Add"]),
        ("Pad(narrow, amounts)", "auto", ["TrtconvConv", "Pad", "Add", "Add"]),
    ],
)
def test_sums_of_padded_volumes_stay_in_plugins(other, mode, expected, tmp_path):
    source = graphs.write(tmp_path / "m.onnx", UP.format(other=other), **UP_WEIGHTS)
    model, inputs = converter.load_converted(source, mode), graphs.inputs_for(source)
    padding.adopt_padded_sums(model, set())
    canonicalize.finish(model)
    assert [node.op_type for node in model.graph] == expected
    graphs.assert_same(list(CpuModel(model)(inputs).values()), graphs.onnx_runtime(source, inputs))


@pytest.mark.parametrize(
    ("precision", "kept", "expected"), [("fp16", [], "fp16"), ("fp16", ["outer"], "fp32"), ("tf32", [], "tf32")]
)
def test_a_padded_sum_keeps_its_name_and_precision(precision, kept, expected, tmp_path):
    source = graphs.write(tmp_path / "m.onnx", UP.format(other="Pad(x, amounts)"), **UP_WEIGHTS)
    trtconv.convert(source, tmp_path / "c.onnx", precision=precision, keep_fp32=kept)
    onnx.checker.check_model(tmp_path / "c.onnx", full_check=True)
    (node,) = (node for node in onnx.load(tmp_path / "c.onnx").graph.node if node.name == "outer")
    assert onnx.helper.get_node_attr_value(node, "arithmetic").decode() == expected
