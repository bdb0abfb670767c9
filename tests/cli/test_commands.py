import asyncio
import contextlib
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from aiohttp import test_utils

from tests.serving.support import document
from tests.support import foreign, graphs
from tests.support.graphs import assert_same
from trtconv.building import backend
from trtconv.building import network as networks
from trtconv.onnx_files.model_file import load_model
from trtconv.operators import OPERATORS
from trtconv.runtime.layers import engine_layers, shares, with_kinds
from trtconv.runtime.loading import load_runnable
from trtconv.selftest.checks import CASES
from trtconv.serving.endpoints import Endpoints
from trtconv.serving.settings import Settings

SHAPES = "--min-shapes", "image:1x8x6x6", "--opt-shapes", "image:2x8x6x6", "--max-shapes", "image:4x8x6x6"
needs_tensorrt = pytest.mark.skipif(not backend.installed_modules(), reason="needs TensorRT in this Python")
FACTORY = """
import torch, torchvision

class Model(torch.nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return {"moved": torchvision.ops.deform_conv2d(x, torch.ones_like(x), torch.eye(2)[..., None, None])}
        return {"moved": x}

def make():
    return Model(), (torch.ones(1, 2, 3, 3),)

def alone():
    return Model()

def broken():
    return open("absent.pth")
"""
EVERY_OPERATOR = """
import torch
from tests.support.examples import BY_NAME, as_list, example
from trtconv_torch.library import torch_op

CALLS = {name: example(name, torch.float32) for name in BY_NAME}
TENSORS = [(name, key) for name, call in CALLS.items() for key, value in call.items() if torch.is_tensor(value)]

class Model(torch.nn.Module):
    def forward(self, tensors):
        calls = {name: {key: value for key, value in call.items() if key != "capacity"} for name, call in CALLS.items()}
        for (name, key), tensor in zip(TENSORS, tensors):
            calls[name][key] = tensor
        return [as_list(torch_op(BY_NAME[name])(**call))[0] for name, call in calls.items()]

def make():
    return Model(), ([CALLS[name][key].clone() for name, key in TENSORS],)
"""


def expected_scores():
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load("model.onnx").graph.initializer}
    image = np.load("in.npz")["image"]
    offset = foreign.convolve(image, np.zeros((2, 18, 6, 6)), weights["v"], pad=(1, 1))
    return np.maximum(foreign.convolve(image, offset, weights["w"], pad=(1, 1)), 0)


def test_export(trtconv):
    Path("my_factory.py").write_text(FACTORY)
    assert "line 6: if x.sum() > 0" in trtconv("export", "my_factory:make", "-o", "m.onnx", status=2).err
    trtconv("export", "my_factory.py:make", "-o", "m.onnx", "--follow-example", "--dynamic", "x:0,2,3")
    x = graphs.random_arrays(x=(3, 2, 4, 5))["x"]
    np.save("x.npy", x)
    trtconv("run", "m.onnx", "--inputs", "x.npy", "-o", "out.npz")
    assert_same([np.load("out.npz")["moved"]], [np.pad(x[..., 1:, 1:], [(0, 0), (0, 0), (0, 1), (0, 1)])])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["my_factory"], "package.module:function"),
        (["no_such_module:make"], "cannot import"),
        (["my_factory:other"], "no function 'other'"),
        (["my_factory:alone"], "must return (model, tuple"),
        (["my_factory:broken"], "absent.pth"),
        (["my_factory:make", "--dynamic", "x"], "name:0,2,3"),
    ],
)
def test_export_mistake(trtconv, arguments, words):
    Path("my_factory.py").write_text(FACTORY)
    assert words in trtconv("export", *arguments, "-o", "m.onnx", status=2).err


@pytest.mark.parametrize("names", [["scores"], ["head/relu", "offset"]])
def test_cutting_a_detector(trtconv, names):
    trtconv("convert", "detector.onnx", "--outputs", *names, "-o", "cut.onnx")
    onnx.checker.check_model("cut.onnx", full_check=True)
    trtconv("run", "cut.onnx", "--inputs", "in.npz", "-o", "out.npz")
    assert list(np.load("out.npz")) == ["scores", "offset"][: len(names)]
    assert_same([np.load("out.npz")["scores"]], [expected_scores()])


def test_other_plugins_nodes_pass_through(trtconv):
    trtconv("convert", "detector.onnx", "-o", "whole.onnx", "--precision", "fp16")
    before, after = (onnx.load(name).graph.node[-1] for name in ("detector.onnx", "whole.onnx"))
    assert (after.name, after.domain, after.op_type) == (before.name, before.domain, before.op_type)
    assert after.attribute == before.attribute
    types = {info.name: info.type.tensor_type.elem_type for info in onnx.load("whole.onnx").graph.value_info}
    assert types[after.input[0]] == onnx.TensorProto.FLOAT


def test_inspect(trtconv):
    out = trtconv("inspect", "detector.onnx", "--json", "report.json").out
    report = json.loads(Path("report.json").read_text())
    assert [(port["name"], port["shape"]) for port in report["inputs"]] == [("image", "?x8x6x6"), ("threshold", "1")]
    assert {"name": "head/dcn", "type": "TrtconvDeformConv", "plugin": True, "fused": ["relu"]} in report["layers"]
    assert "Will not build: layer 'nms' (TheirNMS)" in out
    assert "head/offsets" not in out
    out = trtconv("inspect", "model.onnx", "--layers").out
    assert "head/offsets" in out
    assert "Will not build" not in out


@pytest.mark.parametrize("norms", [1, 11])
def test_inspect_says_what_stays_in_fp32_and_why(trtconv, norms):
    norm = '["size{0}"] s{0} = ReduceL2(x{0}) ["unit{0}"] x{1} = Div(x{0}, s{0}) '
    body = "".join(norm.format(index, index + 1) for index in range(norms))
    graphs.write(
        "norms.onnx", f'g (float[4,8] x) => (float[] x{norms}) {{ ["linear"] x0 = MatMul(x, w) {body} }}', w=(8, 8)
    )
    out = trtconv("inspect", "norms.onnx", "--json", "report.json").out
    found = {entry["layer"]: entry["reason"] for entry in json.loads(Path("report.json").read_text())["in_fp32"]}
    assert len(found) == 2 * norms and "linear" not in found and found["size0"] == "it sums squares"
    assert "it sums squares" in out and (" more " in out) == (norms == 11)
    assert f"unit{norms - 1}" in trtconv("inspect", "norms.onnx", "--layers").out.partition("stays in FP32")[2]


def test_inspect_says_why_a_node_is_wrong(trtconv):
    model = onnx.load("model.onnx")
    del model.graph.node[1].attribute[0]
    onnx.save(model, "model.onnx")
    assert "layer 'head/dcn' (MMCVDeformConv2d): the attribute 'stride'" in trtconv("inspect", "model.onnx").out


@pytest.mark.parametrize(
    "layer",
    [
        {"Name": "dcn", "LayerType": "PluginV2", "Inputs": [{"Name": "x", "Format/Datatype": "Row major FP16"}]},
        {"Name": "dcn", "LayerType": "PluginV3", "Inputs": [{"Name": "x", "Format": "Row major", "Datatype": "FP16"}]},
        {
            "Name": "dcn_myl0_3",
            "LayerType": "custom_layer",
            "Inputs": [{"Name": "x", "Format": "Row major", "Datatype": "FP16"}],
        },
    ],
    ids=["8 and 10", "11", "11, compiled"],
)
def test_inspect_reads_each_form_of_the_engine_inspectors_json(layer):
    """The forms of 11 follow NVIDIA's migration guide and Polygraphy. No engine of 11 was inspected."""
    plugin, other, bare = engine_layers(json.dumps({"Layers": [layer, {"Name": "a + b", "LayerType": "kgen"}, "c"]}))
    assert (plugin["name"], plugin["plugin"]) == ("dcn", True)
    assert plugin["inputs"] == [{"name": "x", "format": "Row major FP16"}]
    assert (other["plugin"], other["fused"], bare["name"]) == (False, ["b"], "c")
    copies = engine_layers(json.dumps({"Layers": [{"Name": "x copy", "LayerType": "Reformat"}]}))
    timed = with_kinds({layer["Name"]: 5.0, "a + b": 2.0, "x copy": 1.0}, [plugin, other, *copies])
    assert shares(timed) == {"plugin": 5 / 8, "reformat": 1 / 8, "other": 2 / 8}


async def served(model, inputs):
    """The outputs from what `serve` runs, in this process."""
    runnable = load_runnable(model)
    endpoints = Endpoints(runnable, "m", Settings())
    request = document({name: array.astype(runnable.inputs[name].dtype) for name, array in inputs.items()})
    for entry in request["inputs"]:
        entry["data"] = np.ravel(entry["data"]).tolist()
    with contextlib.closing(endpoints.scheduler), contextlib.closing(endpoints.codec):
        async with test_utils.TestClient(test_utils.TestServer(endpoints.application())) as client:
            reply = await (await client.post("/v2/models/m/infer", json=request)).json()
    return [np.reshape(output["data"], output["shape"]) for output in reply["outputs"]]


def test_convert_names_the_fp16_layers_for_trtexec_8(trtconv):
    text = """g (float[1,4,8,8] x) => (float[1,4,8,8] y) {
        ["it's $HOME"] a = Conv(x, w) ["wide"] b = Exp(a) ["a,b"] c = Conv(b, w) ["last"] y = Conv(c, w) }"""
    graphs.write("m.onnx", text, w=(4, 4, 1, 1))
    said = trtconv("convert", "m.onnx", "-o", "8.onnx", "--precision", "fp16", "--tensorrt8", "--keep-fp32", "wide").out
    named = shlex.split(said.partition("Give trtexec: ")[2].splitlines()[0])[-1].partition("=")[2].split(",")
    assert {name for name in named if "Cast" not in name} == {"*:fp32", "it's $HOME:fp16", "last:fp16"}


@pytest.mark.parametrize("model", sorted(CASES.glob("*.onnx")), ids=lambda path: path.stem)
def test_every_operator_through_every_command(trtconv, model):
    """`export` is in the next test. `bench` takes only engines, which need a GPU."""
    arrays, inputs = dict(np.load(model.with_suffix(".npz"))), [port.name for port in onnx.load(model).graph.input]
    np.savez("in.npz", **{name: arrays.pop(name) for name in inputs})
    shapes = ["--shapes", "in_x:3x8x4x5,in_offset:3x18x4x5"] if model.stem == "batch" else []
    trtconv("convert", model, "-o", "portable.onnx", "--conv3d", "keep")
    trtconv("convert", model, "-o", "fp16.onnx", "--conv3d", "keep", "--precision", "fp16")
    trtconv("convert", model, "-o", "8.onnx", "--tensorrt8")
    for file in (model, "fp16.onnx"):
        assert "Will not build" not in trtconv("inspect", file, "--layers", "--json", "report.json").out
    trtconv("run", "portable.onnx", "--inputs", "in.npz", "-o", "out.npz")
    assert_same([np.load("out.npz")[name] for name in arrays], list(arrays.values()))
    assert "PASSED" in trtconv("compare", model, "--inputs", "in.npz", "--html", "report.html").out
    assert_same(asyncio.run(served(model, np.load("in.npz"))), list(arrays.values()))
    trtconv("package", model, "-o", "package", *shapes)
    if backend.installed_modules():
        trtconv("build", "fp16.onnx", "-o", "m.engine", *shapes)


def test_every_operator_is_exported_and_inspected(trtconv):
    """The bare operators give their padding rows too, which a file trims, so the two cannot be compared."""
    Path("everything.py").write_text(EVERY_OPERATOR)
    trtconv("export", "everything:make", "-o", "all.onnx", "--conv3d", "plugin", "--no-check")
    assert {node.op_type for node in onnx.load("all.onnx").graph.node} >= {each.node_type for each in OPERATORS}
    assert "Will not build" not in trtconv("inspect", "all.onnx").out


def test_int8_from_calibration_to_a_package(trtconv):
    text = 'g (float[1,8,6,6] x) => (float[1,8,6,6] y) { ["a"] a = Conv(x, w) r = Relu(a) ["b"] y = Conv(r, w) }'
    graphs.write("m.onnx", text, w=(8, 8, 1, 1))
    for seed in range(2):
        np.savez(f"{seed}.npz", **graphs.inputs_for("m.onnx", seed))
    assert "trtconv quantize" in trtconv("package", "m.onnx", "-o", "no", "--precision", "int8", status=2).err
    said = trtconv(
        "quantize", "m.onnx", "--inputs", "0.npz", "1.npz", "-o", "q.onnx", "--method", "percentile", "--cpu"
    )
    assert "Layers in INT8: 2." in said.err
    comparing = ("compare", "q.onnx", "--inputs", "0.npz", "--precision", "int8", "--simulate")
    assert "the tolerance is 0.1." in trtconv(*comparing).out
    command = trtconv(*comparing, "--tolerance", "0.003", "--fix").out.splitlines()[-1].split()
    assert command[-3:] == ["--keep-float", "a", "b"]
    if backend.installed_modules():
        trtconv(*command[1:])
    trtconv("package", "q.onnx", "-o", "package", "--precision", "int8", "--keep-float", "a")
    (packaged,) = Path("package").rglob("*.onnx")
    assert [node.op_type for node in onnx.load(packaged).graph.node].count("DequantizeLinear") == 2


def test_odd_names_and_paths(trtconv):
    names = {"image": "input.1:0 é", "scores": "file", "w": "onnx::Conv_1"}
    model = onnx.load("model.onnx")
    for holder in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        holder.name = names.get(holder.name, holder.name)
    for node in model.graph.node:
        node.name = "[bold]same"
        for ports in (node.input, node.output):
            ports[:] = [names.get(name, name) for name in ports]
    folder = Path("my models, 模型")
    folder.mkdir()
    (folder / "a b.ONNX").write_bytes(model.SerializeToString())
    np.savez("odd.npz", **{names["image"]: np.load("in.npz")["image"].astype(np.float64)})
    trtconv("convert", folder / "a b.ONNX", "-o", folder / "no suffix")
    trtconv("run", folder / "no suffix", "--inputs", "odd.npz", "-o", folder / "out.npz")
    assert_same([np.load(folder / "out.npz")["file"]], [expected_scores()])
    assert "[bold]same" in trtconv("inspect", folder / "no suffix").out


def test_a_weight_beyond_fp16_keeps_its_layer_in_fp32(trtconv):
    model = onnx.load("model.onnx")
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.full((8, 8, 3, 3), 1e5, np.float32), "w"))
    onnx.save(model, "model.onnx")
    done = trtconv("convert", "model.onnx", "-o", "fp16.onnx", "--precision", "fp16")
    assert "warning: layer 'head/dcn' stays in FP32" in done.err
    graph = onnx.load("fp16.onnx").graph
    (node,) = (node for node in graph.node if node.name == "head/dcn")
    assert onnx.helper.get_node_attr_value(node, "arithmetic") == b"fp32"
    assert all(np.isfinite(onnx.numpy_helper.to_array(tensor)).all() for tensor in graph.initializer)


@needs_tensorrt
def test_fp16_is_in_the_types_of_the_network(trtconv):
    trtconv("convert", "model.onnx", "-o", "fp16.onnx", "--precision", "fp16")
    loaded = backend.get_backend()
    if loaded.is_8:
        pytest.skip("TensorRT 8 is not strongly typed")

    def check(builder):
        network, _parser = networks.parse(loaded, builder, load_model("fp16.onnx"))
        layers = {layer.name: layer for layer in map(network.get_layer, range(network.num_layers))}
        for name in ("head/offsets", "head/dcn"):
            assert layers[name].get_input(0).dtype == layers[name].get_output(0).dtype == loaded.trt.float16
        assert network.get_input(0).dtype == network.get_output(0).dtype == loaded.trt.float32

    loaded.with_builder(check)


@needs_tensorrt
def test_build(trtconv):
    assert "GPU memory" in trtconv("build", "model.onnx", "-o", "m.engine", "--precision", "fp16", *SHAPES).err
    assert b"TrtconvDeformConv" in Path("m.engine").read_bytes()
    assert "is a TensorRT engine" in trtconv("convert", "m.engine", "-o", "m.onnx", status=2).err
    message = trtconv("build", "detector.onnx", "-o", "m.engine", *SHAPES, status=2).err
    assert all(words in message for words in ("layer 'nms' (TheirNMS)", "--plugin-lib", "--outputs"))
    for library, words in (("absent.so", "does not exist"), ("in.npz", "in.npz")):
        assert words in trtconv("build", "model.onnx", "-o", "m.engine", *SHAPES, "--plugin-lib", library, status=2).err


@needs_tensorrt
def test_quantised_file_and_attention_build(trtconv):
    foreign.quantised("quantised.onnx")
    foreign.CASES["attention"].write("attention.onnx")
    for name in ("quantised", "attention"):
        trtconv("build", f"{name}.onnx", "-o", f"{name}.engine", "--precision", "fp16")
        assert Path(f"{name}.engine").stat().st_size > 0


@pytest.mark.parametrize(
    "command",
    [
        "convert",
        pytest.param("build", marks=needs_tensorrt),
        pytest.param("run", marks=[needs_tensorrt, pytest.mark.gpu]),
    ],
)
def test_deploying_imports_nothing_of_the_torch_extra(command, trtconv):
    arguments = ["model.onnx", *(SHAPES if command == "build" else ())]
    if command == "run":
        trtconv("build", "model.onnx", *SHAPES, "-o", "m.engine")
        arguments = ["m.engine", "--inputs", "in.npz"]
    call = [sys.executable, "-X", "importtime", "-m", "trtconv", command, *arguments, "-o", "written"]
    done = subprocess.run(call, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "onnxruntime", "onnxscript"}
    assert Path("written").exists()


@pytest.mark.skipif("tensorrt_rtx" not in backend.installed_modules(), reason="needs TensorRT-RTX")
def test_a_whole_detector_builds_with_its_plugin_library(trtconv, monkeypatch):
    source = """#include <stdlib.h>
        __attribute__((constructor)) static void load(void) {
          ((void (*)(void))strtoull(getenv("THEIR_REGISTRATION"), 0, 10))();
        }"""
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "theirs.so"], input=source, text=True, check=True)
    monkeypatch.setenv("TRTCONV_TENSORRT", "tensorrt_rtx")
    options = ["-o", "m.engine", "--precision", "fp16", "--plugin-lib", "theirs.so", *SHAPES]
    command = [sys.executable, Path(foreign.__file__).with_name("their_plugin.py"), "build", "detector.onnx", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "TheirNMS was given keep=5" in done.stdout
    assert "TheirNMS was configured with FLOAT" in done.stdout
    assert all(name in Path("m.engine").read_bytes() for name in (b"TheirNMS", b"TrtconvDeformConv"))
