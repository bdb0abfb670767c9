"""What TensorRT's parsers misread or refuse. ONNX Runtime judges each rewrite, and TensorRT-RTX builds it."""

import os
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import trtconv
from tests.serving.packages import package
from tests.support import graphs
from tests.support.graphs import assert_same, onnx_runtime
from trtconv import converter, inspection
from trtconv.building import backend, network
from trtconv.graph import edit, nodes
from trtconv.graph.lowering import quirks
from trtconv.graph.pipeline import Settings, make_for_engine
from trtconv.onnx_files.model_file import load_model, write_model

needs_rtx = pytest.mark.skipif(backend.installed_modules() != ["tensorrt_rtx"], reason="for TensorRT-RTX alone")
TARGETS = (quirks.TRT8, quirks.TRT10, quirks.TRT11, quirks.RTX, quirks.ANY)
WEIGHTS = {
    "grid": (2, 3, 3, 2), "grid3": (2, 3, 2, 4, 3), "channel": (4,), "row": (6,), "up": (4, 2, 2, 2), "w": (4, 4, 3, 3),
    "w3": (4, 1, 3, 3, 3), "offset": (2, 18, 5, 6), "two": np.array(2), "axes": np.array([1, -1]),
    "threes": np.array([2, -1, 3]), "theta": np.array([2, 3, 2, -1]), "places": np.array([2, 4, -1, 2]),
    "cells": np.array([[1], [0]]), "scales": np.float32([2, 3]), "hundred": np.float32(100), "byte": np.uint8(200),
    "boxes": np.float32([[0.5, 1, 4, 3.5], [-3, -2, 9, 9], [2, 2, 2.2, 2.1]]), "images": np.array([1, 0, 1]),
    "size": np.array([2, 1, 3, 4]), "size3": np.array([2, 1, 2, 3, 4]), "many": np.array([4000]),
    "image": np.array([7, 10]), "block": np.array([2, 3]), "first": np.array(0),
    "none": np.float32([]), "larger": np.array([2, 4, 11, 8]), "step": np.float32(1 / 32), "zero": np.int8(0),
    "square6": (6, 6), "codes": np.arange(36, dtype=np.int8).reshape(6, 6), "ladder": np.float32([1, 2, 3, 4, 5, 6]),
    "gates": (1, 8, 6), "feedback": (1, 8, 2), "angles": (2, 5, 3),
    "yes": np.array(True), "half": np.array([2, 4, 2, 3]), "index": np.zeros((2, 4, 5, 6), np.int64),
}  # fmt: skip
IMAGE, VOLUME, BYTES = "float[2,4,5,6] x", "float[2,4,3,4,5] x", "uint8[2,4,5,6] x"
DEFORM = "DeformConv<pads=[1,1,1,1]>({}, w, offset)"
DEPTHWISE = "Conv<group=4, pads=[1,1,1,1,1,1]>({}, w3)"


def branch(body):
    other = "b () => (float[2,4,5,6] q) { q = Neg(x) }"
    return f"If<then_branch = a () => (float[2,4,5,6] p) {{ {body} }}, else_branch = {other}>(c)"


def loop(shape, layer):
    ports = f"(int64 i, bool c, float[{shape}] h) => (bool d, float[{shape}] p)"
    return f"y = Loop<body = a {ports} {{ d = Identity(c) p = {layer.format('h')} }}>(two, yes, x)"


# By name: the opset, the inputs, the output's type, and the nodes.
REWRITTEN = {
    "bilinear": (20, IMAGE, "float", 'y = GridSample<mode="linear">(x, grid)'),
    "bicubic": (20, IMAGE, "float", 'y = GridSample<mode="cubic">(x, grid)'),
    "names": (19, f"{IMAGE}, bool c", "float", "y = " + branch('["a2"] r = Relu(x) ["a"] p = Sigmoid(r)')),
    "triangle": (14, IMAGE, "float", "y = Trilu(x)"),
    "no axes": (18, IMAGE, "float", "y = ReduceSumSquare<noop_with_empty_axes=1>(x)"),
    "log-sum-exp": (18, IMAGE, "float", "a = Mul(x, hundred) y = ReduceLogSumExp<keepdims=0>(a, axes)"),
    "whole log-sum-exp": (11, IMAGE, "float", "a = Mul(x, hundred) y = ReduceLogSumExp(a)"),
    "group norm": (21, IMAGE, "float", "y = GroupNormalization<num_groups=2>(x, channel, channel)"),
    "scatter": (18, IMAGE, "float", 'a = Neg(x) y = ScatterND<reduction="none">(x, cells, a)'),
    "square": (18, IMAGE, "float", "y = Pow(x, two)"),
    "resize": (18, IMAGE, "float", 'y = Resize<axes=[3,2], mode="linear">(x, , scales)'),
    "all": (20, IMAGE, "bool", "a = Less(x, row) y = ReduceMin(a, axes)"),
    "frame": (18, BYTES, "float", "t = Transpose<perm=[0,3,1,2]>(x) f = Cast<to=1>(t) y = Div(f, hundred)"),
    "bytes wrap": (18, BYTES, "uint8", "a = Add(x, byte) m = Mul(a, x) s = Sub(m, byte) y = Concat<axis=1>(s, x)"),
    "bytes compare": (18, BYTES, "bool", "y = Greater(x, byte)"),
    "mask as bytes": (18, IMAGE, "int32", "b = Less(x, row) u = Cast<to=2>(b) t = Transpose(u) y = Cast<to=6>(t)"),
    "rounded to bytes": (18, IMAGE, "float", "a = Abs(x) u = Cast<to=2>(a) y = Cast<to=1>(u)"),
    "transposed": (18, IMAGE, "float", "a = ConvTranspose<strides=[2,2]>(x, up) m = Mish(a) y = HardSwish(m)"),
    "dilated up": (18, IMAGE, "float", "y = ConvTranspose<strides=[2,1], dilations=[2,3], pads=[1,0,0,1]>(x, up)"),
    "celu": (18, IMAGE, "float", "y = Celu<alpha=0.7>(x)"),
    "standardise": (13, IMAGE, "float", "y = MeanVarianceNormalization(x)"),
    "self-attention": (23, IMAGE, "float", "y = Attention(x, x, x)"),
    "antialiased": (18, IMAGE, "float", 'y = Resize<mode="cubic", antialias=1, exclude_outside=1>(x, , , half)'),
    "celu, negative": (18, IMAGE, "float", "y = Celu<alpha=-2.0>(x)"),
    "log-softmax": (13, IMAGE, "float", "a = Mul(x, hundred) y = LogSoftmax<axis=1>(a)"),
    "old log-softmax": (11, IMAGE, "float", "y = LogSoftmax<axis=2>(x)"),
    "norm pool": (13, IMAGE, "float", "y = GlobalLpPool<p=3>(x)"),
    "tensorflow": (11, IMAGE, "float", 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", '
                   'nearest_mode="floor">(x, none, none, larger)'),
    "affine grid": (16, IMAGE, "float", "a = Reshape(grid3, threes) b = Reshape(x, theta) "
                    "c = ReduceMean<axes=[3], keepdims=0>(b) m = MatMul(a, c) g = Reshape(m, places) "
                    "y = GridSample(x, g)"),
    "mean": (13, IMAGE, "float", "y = Mean(x, row, x)"),
    "clamp": (13, IMAGE, "float", "a = Conv(x, w) y = Clip(a, step)"),
    "old clamp": (9, IMAGE, "float", "a = Conv(x, w) y = Clip<max=0.1>(a)"),
    "factors": (13, "float[3,6] x", "float", "y = Gemm<alpha=0.5, beta=-2.0, transB=1>(x, square6, row)"),
    "steps": (13, "float[3,6] x", "float",
              "p = QuantizeLinear(x, step, zero) a = DequantizeLinear(p, step, zero) "
              "b = DequantizeLinear(codes, ladder) y = MatMul(a, b)"),
    "batch first": (14, "float[5,2,6] x", "float", "y = LSTM<hidden_size=2, layout=1>(x, gates, feedback)"),
    "stateless": (14, "float[5,2,6] x", "float", "y = LSTM<hidden_size=2>(x, gates, feedback)"),
    "grouped attention": (23, "float[2,5,24] x, float[2,7,12] k", "float",
                          "y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=3.0>(x, k, k)"),
    "rotary": (23, IMAGE, "float", "y = RotaryEmbedding<interleaved=1>(x, angles, angles)"),
    "swish": (24, IMAGE, "float", "a = Swish(x) y = Swish<alpha=1.7>(a)"),
    "centre": (18, IMAGE, "float", "y = CenterCropPad<axes=[3,2]>(x, block)"),
    "bits": (18, IMAGE, "int64", "m = Mul(x, hundred) i = Cast<to=7>(m) n = BitwiseNot(i) a = BitwiseAnd(n, many) "
             "y = BitwiseXor(a, i)"),
    "bits shifted": (18, BYTES, "uint8", 'y = BitShift<direction="RIGHT">(x, byte)'),
    "bits of bytes": (18, BYTES, "uint8", "n = BitwiseNot(x) y = BitwiseOr(n, byte)"),
    "integer power": (18, IMAGE, "int64", "m = Mul(x, hundred) i = Cast<to=7>(m) y = Pow(i, two)"),
    "long count": (18, "float[4097] x", "int64", "i = Cast<to=7>(x) y = CumSum(i, first)"),
    "best": (18, "float[9] x", "int64", "a = ArgMax<keepdims=0>(x) b = ArgMin(x) y = Sub(b, a)"),
    "rms": (23, IMAGE, "float", "y = RMSNormalization(x, row)"),
    "infinite": (20, IMAGE, "bool", "r = Relu(x) a = Div(x, r) y = IsInf(a)"),
    "affine": (20, "float[2,2,3] x", "float", "y = AffineGrid(x, size)"),
    "affine volume": (20, "float[2,3,4] x", "float", "y = AffineGrid<align_corners=1>(x, size3)"),
    "fold": (18, "float[2,12,12] x", "float",
             "y = Col2Im<strides=[2,3], pads=[1,0,1,2], dilations=[1,2]>(x, image, block)"),
    "volume": (20, VOLUME, "float", "y = GridSample(x, grid3)"),
    "skip": (18, VOLUME, "float", f"a = {DEPTHWISE.format('x')} j = Concat<axis=1>(a, x) y = Relu(j)"),
    "loop": (18, VOLUME, "float", loop("2,4,3,4,5", DEPTHWISE)),
    "if": (19, f"{IMAGE}, bool c", "float", "y = " + branch(f"r = Relu(x) p = {DEFORM.format('r')}")),
    "if in if": (19, f"{IMAGE}, bool c", "float", "y = " + branch(
        "p = " + branch(f"d = {DEFORM.format('x')} e = Relu(d)").replace(" p)", " e)").replace(" q", " r")
    )),
}  # fmt: skip
# The same, and words of the way out.
REFUSED = {
    "loop": (19, IMAGE, "float", loop("2,4,5,6", DEFORM), "Unroll"),
    "nms": (
        18,
        "float[1,9,4] x, float[1,2,9] s",
        "int64",
        "k = NonMaxSuppression(x, s, many) y = Transpose(k)",
        "on the host",
    ),
    "newer": (28, "float[2,4,6,6] x", "float", 'y = SpaceToDepth<blocksize=2, mode="CRD">(x)', "opset 24"),
    "unsigned": (
        18,
        IMAGE,
        "float",
        "u = Cast<to=13>(x) s = Div(u, u) y = Cast<to=1>(s)",
        "power of two",
    ),
    "automatic": (
        18,
        IMAGE,
        "float",
        'y = ConvTranspose<auto_pad="VALID", strides=[2,2], output_padding=[1,1]>(x, up)',
        "`pads`",
    ),
    "while": (
        18,
        IMAGE,
        "float",
        "y = Loop<body = a (int64 i, bool c) => (bool d, float[2,4,5,6] p) { d = Less(i, two) p = Neg(x) }>(two, yes)",
        "fixed number",
    ),
    "nonzero": (18, IMAGE, "int64", "y = NonZero(x)", "torch.where"),
    "largest in boxes": (16, IMAGE, "float", 'y = RoiAlign<mode="max">(x, boxes, images)', "Take means"),
    "scatter": (18, IMAGE, "float", 'y = ScatterND<reduction="mul">(x, cells, x)', "scatter_add"),
    "scatter elements": (18, IMAGE, "float", 'y = ScatterElements<reduction="mul">(x, index, x)', "TensorRT 10"),
    "unsorted": (18, "float[5000] x", "int64", "v, i = TopK(x, many) y = Unique<sorted=0>(i)", "Change the model"),
    "antialias": (18, IMAGE, "float", 'y = Resize<mode="linear", antialias=1>(x, , , half)', "antialias=False"),
    "dilated": (18, IMAGE, "float", "y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)", "strided slices"),
    "indices": (18, IMAGE, "int64", "v, y = MaxPool<kernel_shape=[2,2]>(x)", "return_indices"),
}


def write(folder, opset, inputs, dtype, body, **more):
    weights = {name: value for name, value in (WEIGHTS | more).items() if name in body}
    return graphs.write(folder / "m.onnx", f"g ({inputs}) => ({dtype}[] y) {{ {body} }}", opset, **weights)


def feeds(path):
    arrays = graphs.inputs_for(path)
    types = {port.name: port.type.tensor_type.elem_type for port in onnx.load(path).graph.input}
    if types["x"] == onnx.TensorProto.UINT8:
        arrays["x"] = np.random.default_rng(0).integers(0, 256, arrays["x"].shape, np.uint8)
    return [arrays | {"c": np.array(taken)} for taken in (True, False)] if "c" in types else [arrays]


def assert_rewrite_keeps_the_result(path, target, tolerance=1e-5):
    model = converter.load_converted(path, "auto")
    quirks.mend(model, target)
    write_model(model, path.with_name("mended.onnx"))
    run = graphs.ours if any(nodes.our_nodes(model)) else onnx_runtime
    for inputs in feeds(path):
        got, want = run(path.with_name("mended.onnx"), inputs), onnx_runtime(path, inputs)
        assert got[0].dtype == want[0].dtype
        assert_same(got, want, tolerance)


@pytest.mark.parametrize("name", sorted(REWRITTEN.keys() - {"batch first"}))  # ONNX Runtime has no `layout`.
def test_a_rewrite_keeps_the_result(name, tmp_path):
    target = {"infinite": quirks.TRT8, "bicubic": quirks.TRT8}
    target["dilated up"] = target["affine grid"] = quirks.RTX
    target = target.get(name, quirks.ANY)
    assert_rewrite_keeps_the_result(write(tmp_path, *REWRITTEN[name]), target)


def test_no_prepared_graph_has_a_quirk_and_each_quirk_has_a_case(tmp_path, monkeypatch):
    seen, matches = set(), quirks.matches

    def noting(*arguments):
        for quirk, node in matches(*arguments):
            seen.add(quirk)
            yield quirk, node

    monkeypatch.setattr(quirks, "matches", noting)
    for name, case in REWRITTEN.items():
        portable = converter.load_converted(write(tmp_path, *case), "auto")
        for target in TARGETS[name == "bits shifted" :]:  # TensorRT 8 refuses it.
            model = portable.clone()
            make_for_engine(model, Settings("fp16" if target == quirks.TRT8 else "bf16", target=target))
            assert not list(matches(model, target)), (name, target)
    for *case, way_out in REFUSED.values():
        model = converter.load_converted(write(tmp_path, *case))
        make_for_engine(model, Settings("fp32", target=quirks.RTX))
        (obstacle,) = quirks.obstacles(model, quirks.RTX)
        assert way_out in obstacle
    assert [quirk.finding for quirk in quirks.QUIRKS if quirk not in seen] == []


def mended(path):
    model = converter.load_converted(path)
    quirks.mend(model, quirks.ANY)
    write_model(model, path.with_name("mended.onnx"))
    return path.with_name("mended.onnx")


@pytest.mark.parametrize("kind", ["int8", "int32", "int64"])
def test_bits_and_powers_are_exact_at_the_ends_of_their_types(kind, tmp_path):
    ends, generator = np.iinfo(kind), np.random.default_rng(0)
    x = np.array([ends.min, ends.min + 1, -1, 0, 1, ends.max, *generator.integers(ends.min, ends.max, 20)], kind)
    ports, arrays = f"{kind}[n,1] x, {kind}[m] z", {"x": x[:, None], "z": x}
    for name, function in (("And", np.bitwise_and), ("Or", np.bitwise_or), ("Xor", np.bitwise_xor)):
        path = mended(write(tmp_path, 18, ports, kind, f"y = Bitwise{name}(x, z)"))
        np.testing.assert_array_equal(onnx_runtime(path, arrays)[0], function(*arrays.values()))
    if kind != "int8":
        path = mended(write(tmp_path, 18, ports, kind, "y = Pow(x, z)"))
        for bases, exponents in ((range(-3, 4), range(-3, 19)), ([-1, 0, 1], [64, 101]), ([2], [ends.bits - 2])):
            arrays = {"x": np.array(bases, kind)[:, None], "z": np.array(exponents, kind)}
            want = torch.pow(*map(torch.from_numpy, arrays.values()))
            np.testing.assert_array_equal(onnx_runtime(path, arrays)[0], want)


@pytest.mark.parametrize("result", ["y, h", "s, y"])
def test_a_recurrent_layer_with_its_batch_first(result, tmp_path):
    body = f"{result} = GRU<hidden_size=2, layout=1, linear_before_reset=1>(x, inner, outer, , , state)"
    weights = graphs.random_arrays(inner=(1, 6, 6), outer=(1, 6, 2), state=(3, 1, 2))
    path, layer = write(tmp_path, 14, "float[3,5,6] x", "float", body, **weights), torch.nn.GRU(6, 2, 1, False, True)
    for own, name in zip(layer.parameters(), ("inner", "outer"), strict=True):
        own.data = torch.from_numpy(weights[name][0, [2, 3, 0, 1, 4, 5]])  # PyTorch has the reset gate first.
    (arrays,) = feeds(path)
    turns, last = layer(torch.from_numpy(arrays["x"]), torch.from_numpy(weights["state"]).transpose(0, 1))
    want = turns[:, :, None] if result == "y, h" else last.transpose(0, 1)
    assert_same(onnx_runtime(mended(path), arrays), [want.detach().numpy()])


@pytest.mark.parametrize(("mode", "sizes"), [("linear", [7, 50]), ("cubic", [9, 11]), ("cubic", [64, 5])])
def test_an_antialiased_resize_keeps_a_nan_where_pytorch_has_it(mode, sizes, tmp_path):
    body = f'y = Resize<mode="{mode}", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5>(x, , , wanted)'
    path = write(tmp_path, 18, "float[1,2,30,23] x", "float", body, wanted=np.array([1, 2, *sizes]))
    (arrays,) = feeds(path)
    arrays["x"][0, 0, 3, 4] = np.nan
    want = torch.nn.functional.interpolate(torch.from_numpy(arrays["x"]), sizes, mode=f"bi{mode}", antialias=True)
    np.testing.assert_allclose(onnx_runtime(mended(path), arrays)[0], want, atol=1e-5)


def test_a_resize_of_a_region_on_chosen_axes(tmp_path):
    options = 'axes=[3,2], mode="linear", coordinate_transformation_mode="tf_crop_and_resize"'
    body, region = f"y = Resize<{options}>(x, region, , image)", np.float32([0.1, 0.2, 0.8, 0.9])
    path = write(tmp_path, 19, IMAGE, "float", body, region=region)
    assert_same(onnx_runtime(mended(path), feeds(path)[0]), ReferenceEvaluator(str(path)).run(None, feeds(path)[0]))


def test_random_samplings(tmp_path):
    generator = np.random.default_rng(int(os.environ.get("TRTCONV_FUZZ_SEED", "0")))
    for _ in range(int(os.environ.get("TRTCONV_FUZZ_ROUNDS", "12"))):
        sizes, pick = generator.integers(2, 6, 3), generator.choice
        options = f'mode="{pick(["linear", "nearest"])}", padding_mode="{pick(["zeros", "border", "reflection"])}"'
        body = f"y = GridSample<{options}, align_corners={pick(2)}>(x, grid3)"
        grid = generator.uniform(-3.5, 3.5, (2, *generator.integers(2, 6, 3), 3)).astype(np.float32) ** pick([1, -1])
        path = write(tmp_path, 20, "float[n,3,{},{},{}] x".format(*sizes), "float", body, grid3=np.float32(grid))
        assert_rewrite_keeps_the_result(path, quirks.TRT10, 1e-4)

        body = f'y = GridSample<mode="cubic", {options.split(", ")[1]}, align_corners={pick(2)}>(x, grid)'
        path = write(
            tmp_path, 20, "float[n,3,{},{}] x".format(*sizes), "float", body, grid=np.float32(grid[:, 0, ..., :2])
        )
        model, (inputs,) = converter.load_converted(path), feeds(path)
        attributes = edit.attributes_of(model.graph[0])
        quirks.mend(model, quirks.TRT8)
        write_model(model, path)
        want = torch.nn.functional.grid_sample(
            *map(torch.from_numpy, (inputs["x"], np.float32(grid[:, 0, ..., :2]))),
            "bicubic",
            attributes["padding_mode"],
            bool(attributes["align_corners"]),
        )
        assert_same(onnx_runtime(path, inputs), [want.numpy()], 1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_random_folds(seed, tmp_path):
    generator, rank = np.random.default_rng(seed), 1 + seed % 3
    block, strides, dilations = generator.integers(1, 4, (3, rank))
    pads, reach = generator.integers(0, 3, (2, rank)), dilations * (block - 1) + 1
    image = reach + generator.integers(0, 6, rank)
    count = np.prod((image + pads.sum(0) - reach) // strides + 1)
    options = f"strides={strides.tolist()}, dilations={dilations.tolist()}, pads={pads.ravel().tolist()}"
    inputs, body = f"float[n,{3 * block.prod()},{count}] x", f"y = Col2Im<{options}>(x, image, block)"
    path = write(tmp_path, 18, inputs, "float", body, image=image, block=block)
    model, (arrays,) = converter.load_converted(path), feeds(path)
    want = ReferenceEvaluator(str(path)).run(None, arrays)  # ONNX Runtime gets dilation wrong, except in 2D.
    quirks.mend(model, quirks.RTX)
    write_model(model, path)
    assert_same(onnx_runtime(path, arrays), want)


@pytest.mark.parametrize(("mode", "spelled"), [("linear", None), ("cubic", "bicubic"), ("nearest", "nearest")])
def test_a_file_for_tensorrt_spells_grid_sample_as_10_reads_it_and_a_portable_one_does_not(mode, spelled, tmp_path):
    path = write(tmp_path, 20, IMAGE, "float", f'y = GridSample<mode="{mode}">(x, grid)')
    for options, want in (({"precision": "fp16"}, spelled), ({}, mode), ({"standard": True}, mode)):
        trtconv.convert(path, tmp_path / "out.onnx", **options)
        (node,) = edit.walk(load_model(tmp_path / "out.onnx"), "GridSample")
        assert node.attributes.get_string("mode") == want


def test_a_file_that_has_its_precision_is_mended_too(tmp_path):
    """Earlier releases wrote such files without these rewrites."""
    model = load_model(write(tmp_path, *REWRITTEN["bilinear"]))
    model.metadata_props[nodes.PRECISION_KEY] = "fp32"
    make_for_engine(model, Settings("fp32", target=quirks.TRT10))
    assert not list(quirks.matches(model, quirks.TRT10))


def test_a_file_for_any_tensorrt_warns_of_what_will_not_build(tmp_path):
    with pytest.warns(UserWarning, match="TensorRT cannot build it with antialiasing"):
        trtconv.convert(write(tmp_path, *REFUSED["antialias"][:4]), tmp_path / "out.onnx", precision="fp16")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trtconv.convert(write(tmp_path, *REFUSED["nonzero"][:4]), tmp_path / "out.onnx", precision="fp16")


@needs_rtx
@pytest.mark.parametrize("name", REWRITTEN)
def test_what_is_rewritten_builds(name, tmp_path):
    trtconv.build(write(tmp_path, *REWRITTEN[name]), tmp_path / "m.engine", "bf16", progress=False)
    assert (tmp_path / "m.engine").stat().st_size


@needs_rtx
@pytest.mark.parametrize(
    "name", ["self-attention", "celu", "standardise", "mean", "clamp", "old clamp", "factors", "stateless", "rotary"]
)
def test_it_builds_in_fp16_and_tensorrt_prints_nothing(name, tmp_path, capfd):
    trtconv.build(write(tmp_path, *REWRITTEN[name]), tmp_path / "m.engine", "fp16", progress=False)
    assert (tmp_path / "m.engine").stat().st_size and not capfd.readouterr().out


@needs_rtx
def test_a_repeated_warning_is_logged_once(caplog):
    loaded = backend.get_backend()
    for text in ("a warning", "another warning", "a warning"):
        loaded.logger.log(loaded.trt.ILogger.Severity.WARNING, text)
    assert caplog.messages == ["a warning", "another warning"]


@needs_rtx
@pytest.mark.parametrize("inputs", ["float[size,size] x, float[a,b] z", "float[n,width] x, float[n,width] z"])
def test_axes_of_one_name_may_differ_in_an_engine(inputs, tmp_path):
    path = write(tmp_path, 18, inputs, "float", "y = Concat<axis=1>(x, z)")
    trtconv.build(path, tmp_path / "m.engine", shapes={"x": (2, 3), "z": (2, 5)}, progress=False)
    assert (tmp_path / "m.engine").stat().st_size


def test_an_antialiased_resize_does_not_trust_the_name_of_an_axis(tmp_path):
    text = """g (float[2,4,h,6] x, float[2,4,k,3] z) => (float[2,4,h,3] y) {
        s = Shape(z) y = Resize<mode="linear", antialias=1, exclude_outside=1>(x, , , s) }"""
    model = converter.load_converted(graphs.write(tmp_path / "m.onnx", text, 18))
    quirks.mend(model, quirks.RTX)
    assert "antialiasing" in quirks.obstacles(model, quirks.RTX)[0]


def test_a_file_for_tensorrt_keeps_only_the_names_that_inputs_share(tmp_path):
    path = write(tmp_path, 18, "float[n,size,size] x, float[n,1,1] z", "float", "y = Add(x, z)")
    trtconv.convert(path, tmp_path / "out.onnx", precision="fp16")
    names = [
        [axis.dim_param for axis in port.type.tensor_type.shape.dim]
        for port in onnx.load(tmp_path / "out.onnx").graph.input
    ]
    assert names == [["n", "", ""], ["n", "", ""]]


def bare_build(path):
    """As trtexec would build it, with our library loaded and nothing else of ours."""
    loaded = backend.get_backend()
    builder = loaded.trt.Builder(loaded.logger)
    parser = loaded.trt.OnnxParser(parsed := builder.create_network(), loaded.logger)
    assert parser.parse_from_file(str(path))
    return bytes(builder.build_serialized_network(parsed, builder.create_builder_config()))


@needs_rtx
@pytest.mark.parametrize("name", ["skip", "if", "volume", "frame", "grouped attention", "swish", "factors", "bits"])
def test_a_packaged_file_builds_in_a_bare_parser_and_builder(name, tmp_path):
    package(write(tmp_path, *REWRITTEN[name]), tmp_path / "out", "--precision", "fp16")
    assert bare_build(tmp_path / "out/models/m/1/model.onnx")


@needs_rtx
def test_the_parser_finds_our_plugins_in_the_domain_of_onnx_runtime(tmp_path):
    trtconv.convert(write(tmp_path, *REWRITTEN["if"]), tmp_path / "ort.onnx", precision="fp16", domain="trt.plugins")
    assert {node.domain for node in onnx.load(tmp_path / "ort.onnx").graph.node} == {"", "trt.plugins"}
    assert b"TrtconvDeformConv" in bare_build(tmp_path / "ort.onnx")


@needs_rtx
@pytest.mark.parametrize(("mode", "read_as"), [("linear", "LINEAR"), ("cubic", "CUBIC")])
def test_a_recent_parser_reads_the_older_spelling(mode, read_as, tmp_path):
    model = converter.load_converted(write(tmp_path, 20, IMAGE, "float", f'y = GridSample<mode="{mode}">(x, grid)'))
    make_for_engine(model, Settings("fp32"))
    loaded = backend.get_backend()

    def modes(builder):
        parsed, _parser = network.parse(loaded, builder, model)
        (layer,) = (layer for layer in parsed if layer.type == loaded.trt.LayerType.GRID_SAMPLE)
        layer.__class__ = loaded.trt.IGridSampleLayer
        return layer.interpolation_mode.name

    assert loaded.with_builder(modes) == read_as


@needs_rtx
@pytest.mark.parametrize("name", REFUSED)
def test_inspect_and_build_say_the_same_before_building(name, tmp_path):
    *case, way_out = REFUSED[name]
    (problem,) = inspection.inspect(write(tmp_path, *case), ())["problems"]
    with pytest.raises(trtconv.Error) as refusal:
        trtconv.build(tmp_path / "m.onnx", tmp_path / "m.engine")
    assert way_out in problem
    assert str(refusal.value) == problem


@needs_rtx
@pytest.mark.parametrize(
    ("inputs", "dtype", "body", "words"),
    [
        ("float[3,3] x", "float", "y = Det(x)", r"\(Det\): it does not have this operator"),
        (BYTES, "uint8", 'y = Resize<mode="linear">(x, , , half)', r"\(Resize\).*(?i:uint8)"),
        (BYTES, "uint8", "y = Trilu(x)", r"\(Trilu\).*(?i:uint8)"),
    ],
)
def test_the_parsers_own_refusals_are_legible(inputs, dtype, body, words, tmp_path):
    with pytest.raises(trtconv.Error, match=words) as refusal:
        trtconv.build(write(tmp_path, 18, inputs, dtype, body), tmp_path / "m.engine")
    assert not any(noise in str(refusal.value) for noise in ("Assertion", "driver", ".cpp"))
