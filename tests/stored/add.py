"""python -m tests.stored.add: stores the samples of each operator that has none. It never replaces a file."""

import ctypes
import json

import numpy as np
import onnx_ir as ir
import torch

import trtconv
from tests.support import engine_plugins, fused
from tests.support.examples import BY_NAME, as_plugin, example, example_call
from tests.support.packs import as_pack_plugin, square_pack
from tests.support.plugin_host import Host, tensor_array
from tests.support.stored import NEWEST
from trtconv import native
from trtconv.graph import edit, inference, nodes, pipeline
from trtconv.onnx_files.model_file import save_model
from trtconv.operators.arithmetic import CHANNEL_ARITHMETIC, LAYER_NORM, MAP_TOKENS
from trtconv.operators.spec import DOMAIN, Role
from trtconv.runtime.loading import load_runnable


def write_model(operator, path):
    """One node, with its weights in the file. It gives the inputs, which are halves so that they take little space."""
    graph = ir.Graph([], [], nodes=[], opset_imports={edit.STANDARD: 18, DOMAIN: 1}, name=operator.name)
    emit, arguments, inputs = edit.Emitter(graph), example(operator.name, torch.float16), {}
    arguments.pop("capacity", None)  # The example's overflows.
    for port in operator.inputs:
        if port.name in arguments:
            array = arguments[port.name].numpy()
            dtype = ir.DataType.INT32 if port.role == Role.INDICES else ir.DataType.FLOAT
            if port.role == Role.WEIGHTS:
                arguments[port.name] = emit.constant(array, dtype)
            else:
                name = f"in_{port.name}"
                arguments[port.name] = ir.Value(name=name, shape=ir.Shape(array.shape), type=ir.TensorType(dtype))
                graph.inputs.append(arguments[port.name])
                inputs[name] = array
    for port, value in zip(operator.outputs, nodes.emit_node(emit, operator, **arguments).outputs, strict=True):
        value.name = f"out_{port.name}"
        graph.outputs.append(value)
    model = ir.Model(graph, ir_version=10)
    inference.infer(model)
    pipeline.make_portable(model, pipeline.Settings(conv3d="keep"))
    save_model(model, path)
    return inputs


def store_plugins(host, name, cases):
    for case in cases:
        built = host.build(host.creator(case["type"], "1"), case["attributes"], tensor_array(case["tensors"]))
        case["blob"] = built.blob.hex()
    (NEWEST / f"{name}.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))


def main():
    host = Host(11)
    ctypes.CDLL(str(native.library_path("trtconv_trt11")))
    for name, operator in BY_NAME.items():
        model = NEWEST / f"{name}.onnx"
        if model.exists():
            continue
        inputs = write_model(operator, model)
        np.savez_compressed(model.with_suffix(".npz"), **inputs, **load_runnable(model)(inputs))
        trtconv.convert(model, model.with_suffix(".fp16.onnx"), precision="fp16", conv3d="keep")
        store_plugins(host, name, [as_plugin(example_call(name, dtype)) for dtype in (torch.float32, torch.float16)])
    if not (NEWEST / "deform_conv_pack.jsonl").exists():  # Only engines hold it.
        store_plugins(host, "deform_conv_pack", [as_pack_plugin(*square_pack(64, 5))])
    half, floats = torch.ones(2, 12, 5, 6).half(), torch.ones(2, 2, 5, 6)
    programs = {"steps": torch.ones(3, 9, 3).int(), "constants": torch.ones(3, 9), "source0": half, "source1": floats}
    rows = {"input": half, "scale": torch.ones(6), "bias": torch.ones(6), "residual": half}
    for operator, inputs in (
        (CHANNEL_ARITHMETIC, programs),
        (LAYER_NORM, rows),
        (MAP_TOKENS, {"map0": half, "map1": half[..., :3]}),
    ):
        if not (NEWEST / f"{operator.name}.jsonl").exists():
            store_plugins(host, operator.name, [engine_plugins.as_plugin(operator, "fp16", inputs)])
    for operator, draw in fused.DRAWS.items():
        if not (NEWEST / f"{operator.name}.jsonl").exists():
            store_plugins(host, operator.name, fused.random_plugins(draw, 4))


if __name__ == "__main__":
    main()
