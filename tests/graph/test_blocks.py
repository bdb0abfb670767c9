"""Which work around a 3D convolution `build` gives to it, and that the graph then means the same."""

import random

import numpy as np
import onnx
import onnx.reference
import onnx_ir as ir
import pytest
import torch

import trtconv
from tests.support import graphs
from tests.support.fused import by_pytorch
from trtconv import converter, native
from trtconv.building import backend, conv_choice, kernel_choice, kernel_timer
from trtconv.device import cuda
from trtconv.graph import edit, nodes, pipeline
from trtconv.graph.lowering import quirks
from trtconv.independence.proof import batch_obstacle
from trtconv.onnx_files.model_file import load_model
from trtconv.operators.volumetric import FUSED_CONV

SAME = "<pads=[1,1,1,1,1,1]>"
VOLUME = "float[n,8,3,4,8]"  # As wide as it has channels, so that a wrong axis still fits.
SHAPES = {"w": (8, 8, 3, 3, 3), "v": (8, 8, 3, 3, 3), "wide": (8, 16, 3, 3, 3), "wider": (8, 24, 3, 3, 3)}
SHAPES |= {"thin": (4, 8, 3, 3, 3), "of_thin": (8, 4, 3, 3, 3), "of_both": (8, 12, 3, 3, 3), "deep": (8, 1, 3, 3, 3)}
SHAPES |= {"s": (8,), "b": (8,), "s4": (4,), "gamma": (8, 1, 1, 1), "beta": (8, 1, 1, 1), "by_depth": (3, 1, 1)}
NUMBERS = {"tiny": 2**-14, "half": 0.5, "one": 1, "two": 2, "three": 3, "minus_half": -0.5}
INTEGERS = {"channels": [1], "depth": [2], "last": [-1], "two_axes": [1, 2], "causal": [0, 0, 2, 1, 1, 0, 0, 0, 1, 1]}
INTEGERS |= {"start": [0], "end": [2**63 - 1], "twice": [1, 1, 2, 1, 1]}


def write(path, body, inputs="", outputs=""):
    """The constants are exact in FP16 and BF16."""
    arrays = {name: (np.round(x * 16) / 128).astype(np.float32) for name, x in graphs.random_arrays(**SHAPES).items()}
    arrays |= {name: np.float32(x) for name, x in NUMBERS.items()} | {name: np.array(x) for name, x in INTEGERS.items()}
    return graphs.write(path, f"g ({VOLUME} x {inputs}) => ({VOLUME} y {outputs}) {{ {body} }}", 21, **arrays)


def specialised(path, precision="fp16", conv3d="plugin", **options):
    model, settings = (
        load_model(path),
        pipeline.Settings(precision, conv3d=conv3d, **{"target": quirks.TRT10} | options),
    )
    pipeline.make_portable(model, settings)
    pipeline.make_for_engine(model, settings)
    return model


def run_plugin(node, inputs):
    operator, attributes = nodes.operator_of(node), edit.attributes_of(node)
    tensors = dict(zip(nodes.plugin_inputs(node), map(torch.from_numpy, inputs), strict=True))
    if "weight" in tensors:
        tensors["weight"] = tensors["weight"][..., : attributes["input_channels"]].movedim(-1, 1)
    if operator.name == "group_norm":
        tensors = {name if name == "input" else f"norm_{name}": x for name, x in tensors.items()}
        return [
            by_pytorch(tensors, {f"norm_{name}": x for name, x in attributes.items()} | {"norm": "group"})["normalised"]
        ]
    found = by_pytorch(tensors, attributes)
    return [found[port.name] for port in operator.outputs_of(attributes)]


def run_exactly(model, inputs):
    """In FP64 and in the order of the nodes. The library must take each plugin too."""
    known = {name: edit.constant(value) for name, value in model.graph.initializers.items()} | inputs
    known = {name: x if x.dtype.kind == "i" else x.astype(np.float64) for name, x in known.items()}
    for node in model.graph:
        given = [known[value.name] for value in edit.inputs_of(node)]
        if nodes.operator_of(node):
            tensors = [native.Tensor.of(0, x.dtype, 0, a.shape) for x, a in zip(node.inputs, given, strict=True)]
            assert native.accepts(node.op_type, edit.attributes_of(node), tensors, len(node.outputs))
            results = [tensor.numpy() for tensor in run_plugin(node, given)]
        elif node.op_type == "Cast":
            results = given
        else:
            opsets = {"": model.opset_imports[""]}
            results = onnx.reference.ReferenceEvaluator(ir.to_proto(node), opsets).run(None, known)
        known |= {value.name: result for value, result in zip(node.outputs, results, strict=True)}
    return [known[value.name] for value in model.graph.outputs]


def parts(model):
    """Each fused layer's tensors but its constants, and the other nodes' types."""
    found = []
    for node in model.graph:
        if node.op_type.startswith("TrtconvFused"):
            ports = [name for name, value in nodes.plugin_inputs(node).items() if not value.is_initializer()]
            outputs = nodes.operator_of(node).outputs_of(edit.attributes_of(node))
            found.append(" ".join([node.op_type[12:], *ports[1:], ">", *(port.name for port in outputs)]))
        elif node.op_type != "Cast":
            found.append(node.op_type.removeprefix("Trtconv"))
    return found


def checked(path, **options):
    model, inputs = specialised(path, **options), graphs.inputs_for(path)
    graphs.assert_same(run_exactly(model, inputs), graphs.onnx_runtime(path, inputs))
    return model


def conv(output, source, weight="w"):
    return f" {output} = Conv{SAME}({source}, {weight}) "


def norm(output, source):
    return f" {output}0 = InstanceNormalization({source}, s, b) {output} = LeakyRelu<alpha=0.25>({output}0) "


def normalize(output, source):
    """As PyTorch exports `F.normalize`."""
    return f""" {output}0 = ReduceL2({source}, channels) {output}1 = Max({output}0, tiny) {output}2 = Shape({source})
        {output}3 = Expand({output}1, {output}2) {output} = Div({source}, {output}3) """


def wan(output, source, weight):
    o = output
    return f"""{normalize(f"{o}n", source)} {o}1 = Mul({o}n, three) {o}2 = Mul({o}1, gamma) {o}3 = Sigmoid({o}2)
        {o}4 = Mul({o}2, {o}3) {o}5 = Pad({o}4, causal) {o} = Conv({o}5, {weight}, b) """


FIRST = conv("c", "x") + norm("a", "c")
FRAMES = "first = Slice(a, start, channels, depth) final = Slice(a, last, end, depth) "
AFTER_FRAMES = " y = Conv<pads=[0,1,1,0,1,1]>(j, v)"
WAN = wan("p", "x", "w") + wan("q", "p", "v")
BLOCKS = {
    "a chain": (FIRST + conv("y", "a", "v"), ["Conv > output table", "Conv input_table > output"]),
    "a skip": (
        FIRST + conv("d", "a", "v") + "j = Concat<axis=1>(d, a)" + conv("y", "j", "wide"),
        ["Conv > output table", "Conv input_table > output", "Conv second second_table > output"],
    ),
    "one reader that is the other's residual": (
        FIRST + conv("d", "a") + conv("e", "a", "v") + "y = Add(d, e)",
        ["Conv > output table", "Conv input_table > output", "Conv residual input_table > output"],
    ),
    "norms before convolutions": (
        norm("a", "x") + conv("c", "a") + norm("e", "c") + conv("f", "e", "v") + "y = Add(f, c)",
        ["Norm > table", "Conv input_table > output table", "Conv residual input_table > output"],
    ),
    "a residual that comes after the convolution": (
        conv("c", "x") + "a = InstanceNormalization(c, s, b) r = Sin(x) t = Add(a, r)" + conv("y", "t"),
        ["Sin", "Conv norm_residual > normalised", "Conv > output"],
    ),
    "a residual that is made of the convolution": (
        conv("c", "x") + "a = InstanceNormalization(c, s, b) r = Sin(c) y = Add(a, r)",
        ["Conv > output", "Sin", "GroupNorm"],
    ),
    "another reader": (FIRST + conv("d", "a") + "y = Mul(d, a)", ["Conv > normalised", "Conv", "Mul"]),
    "a source that is the residual too": (
        FIRST + conv("d", "a") + "y = Add(d, a)",
        ["Conv > normalised", "Conv residual > output"],
    ),
    "two norms of one output": (
        FIRST + "e = GroupNormalization<num_groups=2>(c, b, s) y = Mul(a, e)",
        ["Conv > output normalised", "GroupNorm", "Mul"],
    ),
    "two norms in turn": (
        FIRST + norm("e", "a") + conv("y", "e"),
        ["Conv > normalised", "Norm > table", "Conv input_table > output"],
    ),
    "a join with itself": (
        FIRST + "j = Concat<axis=1>(a, a)" + conv("y", "j", "wide"),
        ["Conv > normalised", "Conv second > output"],
    ),
    "a join of a join": (
        conv("c", "x") + "r = Sin(c) i = Concat<axis=1>(c, r) j = Concat<axis=1>(i, r)" + conv("y", "j", "wider"),
        ["Conv > output", "Sin", "Concat", "Conv second > output"],
    ),
    "a join of three": (
        conv("c", "x") + "r = Sin(c) j = Concat<axis=1>(c, r, c)" + conv("y", "j", "wider"),
        ["Conv > output", "Sin", "Concat", "Conv > output"],
    ),
    "a join of frames": (
        conv("c", "x") + "r = Sin(c) j = Concat<axis=2>(c, r) y = Conv<pads=[1,1,1,1,1,1], strides=[2,1,1]>(j, w)",
        ["Conv > output", "Sin", "Concat", "Conv > output"],
    ),
    "a join of odd channels": (
        conv("c", "x", "thin") + "r = Sin(x) j = Concat<axis=1>(c, r)" + conv("y", "j", "of_both"),
        ["Conv > output", "Sin", "Concat", "Conv > output"],
    ),
    "a norm of odd channels": (
        conv("c", "x", "thin") + "a = InstanceNormalization(c, s4, s4)" + conv("y", "a", "of_thin"),
        ["Conv > normalised", "Conv > output"],
    ),
    "repeated edges": (
        FIRST + 'p = Pad<mode="edge">(a, causal) y = Conv(p, v)',
        ["Conv > output table", "Conv input_table > output"],
    ),
    "repeated edges of an input": ('p = Pad<mode="edge">(x, causal) y = Conv(p, v)', ["Pad", "Conv > output"]),
    "reflected edges": (
        FIRST + 'p = Pad<mode="reflect">(a, causal) y = Conv(p, v)',
        ["Conv > normalised", "Pad", "Conv > output"],
    ),
    "a repeated first frame": (
        FIRST + FRAMES + "t = Tile(first, twice) j = Concat<axis=2>(t, a)" + AFTER_FRAMES,
        ["Conv > output table", "Conv input_table > output"],
    ),
    "a frame at each end": (
        FIRST + FRAMES + "j = Concat<axis=2>(first, a, final)" + AFTER_FRAMES,
        ["Conv > output table", "Conv input_table > output"],
    ),
    "frames at the wrong ends": (
        FIRST + FRAMES + "j = Concat<axis=2>(final, a, first)" + AFTER_FRAMES,
        ["Conv > normalised", "Slice", "Slice", "Concat", "Conv > output"],
    ),
    "frames of another volume": (
        FIRST + FRAMES + "j = Concat<axis=2>(first, first, c)" + AFTER_FRAMES,
        ["Conv > output normalised", "Slice", "Concat", "Conv > output"],
    ),
    "Wan's": (WAN + "y = Add(q, x)", ["Norm > normalised", "Conv > normalised", "Conv residual > output"]),
    "a channel norm of a residual": (
        conv("c", "x") + wan("p", "c", "v") + "y = Add(p, c)",
        ["Conv > output normalised", "Conv residual > output"],
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_means_the_same(name, tmp_path):
    body, expected = BLOCKS[name]
    assert parts(checked(write(tmp_path / "m.onnx", body))) == expected


@pytest.mark.parametrize("seen", ["c", "a", "d"])
def test_an_output_of_the_graph_stays(seen, tmp_path):
    body = FIRST + conv("d", "a") + normalize("e", "d") + conv("y", "e", "v")
    checked(write(tmp_path / "m.onnx", body, outputs=f", {VOLUME} {seen}"))


@pytest.mark.parametrize("seed", range(6))
def test_random_blocks_mean_the_same(seed, tmp_path):
    pick, names, body = random.Random(seed), ["x"], ""
    for name in [*(f"t{letter}" for letter in "abcdefghi"), "y"]:
        last, other = names[-1], pick.choice(names)
        join = f" {name}j = Concat<axis=1>({last}, {other})" + conv(name, f"{name}j", "wide")
        steps = [conv(name, last), join, norm(name, last), normalize(name, last), f" {name} = Add({last}, {other}) "]
        body += pick.choices(steps, [3, 2, 3, 1, 2])[0]
        names.append(name)
    checked(write(tmp_path / "m.onnx", body))


SQUARES = "q = Mul(x, x) m = ReduceMean(q, channels) e = Add(m, half) r = Sqrt(e) "
MOVED = """t = Transpose<perm=[0,2,3,4,1]>(x) q = Pow(t, two) m = ReduceMean(q, last) e = Add(m, half) r = Sqrt(e)
    i = Reciprocal(r) u = Mul(t, i) k = Mul(u, s) y = Transpose<perm=[0,4,1,2,3]>(k)"""
SPELLINGS = {
    "normalize": normalize("a", "x") + "c = Mul(gamma, a) d = Add(c, beta) y = Relu(d)",
    "a floor that is met": "l = ReduceL2(x, channels) m = Clip(l, three) a = Div(x, m) y = Mul(a, two)",
    "a mean of squares": SQUARES + "a = Div(x, r) y = Mul(a, gamma)",
    "a mean with a floor": SQUARES + "f = Max(one, r) i = Div(one, f) a = Mul(i, x) y = Mul(a, gamma)",
    "a power": "q = ReduceSumSquare(x, channels) h = Mul(q, half) e = Add(two, h) i = Pow(e, minus_half) a = Mul(x, i)"
    " y = Relu(a)",
    "channels last": MOVED,
}
NEAR_MISSES = {
    "another axis": "l = ReduceL2(x, depth) y = Div(x, l)",
    "the last axis": "l = ReduceL2(x, last) y = Div(x, l)",
    "two axes": "l = ReduceL2(x, two_axes) y = Div(x, l)",
    "another norm": "l = ReduceL1(x, channels) y = Div(x, l)",
    "another tensor": "t = Sin(x) l = ReduceL2(t, channels) y = Div(x, l)",
    "a product": "l = ReduceL2(x, channels) y = Mul(x, l)",
    "the inverse": "l = ReduceL2(x, channels) y = Div(l, x)",
    "a ceiling": "l = ReduceL2(x, channels) m = Clip(l, one, two) y = Div(x, m)",
    "a floor for each channel": "l = ReduceL2(x, channels) m = Max(l, gamma) y = Div(x, m)",
    "epsilon outside the root": "l = ReduceL2(x, channels) m = Add(l, half) y = Div(x, m)",
    "no root": SQUARES + "y = Div(x, e)",
    "a fourth power": "p = Mul(x, x) " + SQUARES.replace("Mul(x, x)", "Mul(p, p)") + "y = Div(x, r)",
    "another numerator": SQUARES + "i = Div(two, r) y = Mul(x, i)",
    "another order": MOVED.replace("[0,4,1,2,3]", "[0,3,1,2,4]"),
}


@pytest.mark.parametrize("target", [quirks.RTX, quirks.TRT8])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_channel_norm_is_one_layer(name, target, tmp_path):
    assert parts(checked(write(tmp_path / "m.onnx", SPELLINGS[name]), target=target)) == ["Norm > normalised"]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_is_nearly_a_channel_norm_stays(name, tmp_path):
    body = NEAR_MISSES[name].replace("y =", "z =") + " y = Tanh(z)"
    assert "Norm > normalised" not in parts(checked(write(tmp_path / "m.onnx", body)))


@pytest.mark.parametrize(
    ("after", "left"),
    [("y = Mul(a, by_depth)", "Mul"), ("y = Mul(a, s)", "Mul"), ("r = Relu(a) y = Add(r, beta)", "Add")],
)
def test_a_channel_norm_takes_only_its_own_followers(after, left, tmp_path):
    assert parts(checked(write(tmp_path / "m.onnx", normalize("a", "x") + after))) == ["Norm > normalised", left]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"precision": "bf16"}, 3),
        ({"precision": "fp32"}, 0),
        ({"conv3d": "native"}, 0),
        ({"conv3d": "keep"}, 0),
        ({"conv3d": "auto"}, 2),
    ],
)
def test_only_our_layers_in_16_bits_are_fused(options, count, tmp_path):
    model = specialised(write(tmp_path / "m.onnx", BLOCKS["Wan's"][0]), **options)
    assert sum(node.op_type.startswith("TrtconvFused") for node in model.graph) == count


@pytest.mark.parametrize("kept", ["first", "norm", "second"])
def test_a_layer_that_is_kept_in_fp32_stays_apart(kept, tmp_path):
    body = f'["first"]{conv("c", "x")}["norm"] a = InstanceNormalization(c, s, b) ["second"]{conv("y", "a", "v")}'
    model = checked(write(tmp_path / "m.onnx", body), keep_fp32=[kept])
    assert [node.attributes.get_string("arithmetic") for node in model.graph if node.name == kept] == ["fp32"]


def test_a_grouped_convolution_stays_apart(tmp_path):
    body = "c = Conv<pads=[1,1,1,1,1,1], group=8>(x, deep)" + norm("a", "c") + f"y = Conv{SAME[:-1]}, group=8>(a, deep)"
    assert parts(specialised(write(tmp_path / "m.onnx", body))) == ["Conv", "GroupNorm", "Conv"]


def test_a_converted_file_still_gets_fp16_ports_and_shares_batches(tmp_path):
    model = specialised(write(tmp_path / "m.onnx", BLOCKS["a skip"][0]))
    assert batch_obstacle(model, 4) is None
    pipeline.make_for_engine(model, pipeline.Settings("fp16", fp16_io=True))
    assert [value.dtype for value in (*model.graph.inputs, *model.graph.outputs)] == [ir.DataType.FLOAT16] * 2
    inputs = graphs.inputs_for(tmp_path / "m.onnx")
    graphs.assert_same(run_exactly(model, inputs), graphs.onnx_runtime(tmp_path / "m.onnx", inputs))


def test_a_plugin_may_be_slower_by_the_passes_that_it_spares(tmp_path):
    body = conv("t", "x") + "u = Sin(t)" + conv("c", "u") + norm("a", "c") + conv("d", "a") + normalize("y", "d")
    model = converter.load_converted(write(tmp_path / "m.onnx", body), "plugin")
    layers = [node for node in model.graph if node.op_type == "TrtconvConv"]
    spared = [conv_choice.spared_microseconds(node, "fp16") for node in layers]
    assert spared == pytest.approx([0, 3, 12], abs=0.01)
    assert [conv_choice.plugin_wins(layers[0], 24, 20, time) for time in spared] == [False, False, True]
    assert not conv_choice.spared_microseconds(layers[2], "fp32")


def test_a_layer_that_was_timed_as_native_gets_its_padding(tmp_path):
    path = write(tmp_path / "m.onnx", 'p = Pad(x, causal) ["layer"] y = Conv(p, w)')
    model = converter.load_converted(path)
    pipeline.run(model, pipeline.routing_passes({"layer": False}))
    assert [node.op_type for node in model.graph] == ["Conv"]
    inputs = graphs.inputs_for(path)
    graphs.assert_same(run_exactly(model, inputs), graphs.onnx_runtime(path, inputs))


@pytest.mark.skipif(not backend.installed_modules(), reason="needs TensorRT in this Python")
@pytest.mark.parametrize("name", ["a skip", "a join of a join", "Wan's"])
def test_blocks_build(name, tmp_path):
    path, shapes = write(tmp_path / "m.onnx", BLOCKS[name][0]), {"x": [(batch, 8, 3, 4, 8) for batch in (1, 2, 5)]}
    trtconv.build(path, tmp_path / "m.engine", "fp16", shapes, conv3d="plugin")
    assert b"TrtconvFusedConv" in (tmp_path / "m.engine").read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a skip", "Wan's"])
def test_a_build_can_time_a_blocks_kernels(name, tmp_path):
    source = converter.load_converted(write(tmp_path / "m.onnx", BLOCKS[name][0]), "plugin")
    prepared, settings = source.clone(), pipeline.Settings("fp16", profiles={"x": ((2, 8, 3, 4, 8),) * 3})
    pipeline.make_for_engine(prepared, settings)
    layers = list(kernel_choice.usual_layers(prepared, source, settings))
    assert len(layers) == len(list(nodes.our_nodes(prepared, FUSED_CONV))) > 1
    with cuda.Context.current():
        for _, plugin, output in layers:
            tactic = kernel_timer.KernelTimer().quickest(plugin) or native.Tactic(kernel="separate_passes")
            native.Layer(
                FUSED_CONV.node_type, plugin.attributes | {"tactic": kernel_choice.tactic_text(tactic, output)}
            )
