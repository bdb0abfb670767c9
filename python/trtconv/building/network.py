"""A prepared ONNX model as a TensorRT network."""

import re
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from trtconv.building.backend import Backend
from trtconv.building.logger import tidy
from trtconv.errors import Error
from trtconv.graph import canonicalize, edit
from trtconv.graph.kinds import EXACT, FLOAT, INT32, INT64, NEEDS_FP32
from trtconv.graph.lowering import quirks
from trtconv.onnx_files.model_file import write_model
from trtconv.scratch import scratch_folder


def missing_plugins(model: ir.Model, is_known: Callable[[str], bool]) -> list[str]:
    """Says in our words what the parser would call "Plugin not found", once for each operator."""
    foreign = [node for node in edit.walk(model) if canonicalize.is_foreign(node)]
    return [
        f"layer '{node.name}' ({op_type}): neither TensorRT nor trtconv has this operator. Give its plugin library "
        f"with --plugin-lib, or {quirks.CUT}."
        for op_type, node in {node.op_type: node for node in reversed(foreign)}.items()
        if not is_known(op_type)
    ]


def parse(backend: Backend, builder: Any, model: ir.Model) -> tuple[Any, Any]:
    """The network, and the parser, which owns its weights."""
    flags = backend.trt.NetworkDefinitionCreationFlag
    flag = flags.EXPLICIT_BATCH if backend.is_8 else getattr(flags, "STRONGLY_TYPED", None)
    with backend.lock:
        network = builder.create_network(0 if flag is None else 1 << int(flag))
        parser = backend.trt.OnnxParser(network, backend.logger)
        plugins = backend.plugin_names()
    problems = missing_plugins(model, lambda name: name in plugins or parser.supports_operator(name))
    if problems := problems + quirks.obstacles(model, backend.target, plugins.__contains__):
        raise Error("\n\n".join(problems))
    with scratch_folder() as folder:
        path = folder / "model.onnx"
        try:
            write_model(model, path)
        except OSError as error:
            raise Error(f"cannot write to {folder}: {error.strerror}. Set TMPDIR to a folder with more room.") from None
        with backend.lock:
            parsed = parser.parse(path.read_bytes(), str(path))
    if not parsed:
        raise Error(_parser_failure(backend, parser, model))
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise Error(
                f"the values of the input '{tensor.name}' decide a tensor's shape. Make it a constant, "
                "or take the size from another input's shape."
            )
    return network, parser


def _parser_failure(backend: Backend, parser: Any, model: ir.Model) -> str:
    logged = backend.take_errors()
    if "trtconv layer" in logged or not parser.num_errors:
        return f"{backend.name} cannot read the model: {logged}"
    error, place = parser.get_error(0), "the model"
    # The description may start with the C++ of a failed assertion, and may be nothing else.
    cause = re.sub(r'^Assertion failed: .*?: |^.*&& "|"$', "", tidy(error.desc()))
    if 0 <= error.node() < len(model.graph):
        node = model.graph[error.node()]
        place = f"the layer '{node.name}' ({node.op_type})"
        if cause == "false" or "Plugin not found" in cause:
            cause = "it does not have this operator."
    return f"{backend.name} cannot build {place}: {cause}\nChange that part of the model, or {quirks.CUT}."


def pin_fp32_layers(backend: Backend, network: Any, model: ir.Model, marked: bool = False) -> None:
    """TensorRT 8 takes a graph's types as hints, so each layer that the graph has in FP32 must be told so.

    With `marked`, only those that need it, since a graph with Q/DQ pairs has all its standard layers in FP32.
    """
    float32 = backend.trt.float32
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    producers = {layer.get_output(index).name: layer for layer in layers for index in range(layer.num_outputs)}
    computed = {value.name for node in edit.walk(model) for value in node.outputs}
    wanted = [node for node in edit.walk(model) if not marked or NEEDS_FP32 in node.metadata_props]
    pending = [value.name for node in wanted if _is_fp32_arithmetic(node) for value in node.outputs]
    while pending:
        layer = producers.pop(pending.pop(), None)
        if layer is None:
            continue
        inputs = [tensor for index in range(layer.num_inputs) if (tensor := layer.get_input(index)) is not None]
        if inputs[0].dtype in (float32, backend.trt.float16) if inputs else layer.get_output(0).dtype == float32:
            layer.precision = float32
        for index in range(layer.num_outputs):
            if layer.get_output(index).dtype == float32:
                layer.set_output_type(index, float32)
        # Its constants, which may be positions, and the other layers that the parser made of the same node.
        pending += [tensor.name for tensor in inputs if tensor.name not in computed]


def _is_fp32_arithmetic(node: ir.Node) -> bool:
    if not canonicalize.is_standard(node) or node.op_type in ("Shape", "Size", "If", "Loop", "Scan"):
        return False
    if node.op_type == "Cast" and node.outputs[0].dtype not in (INT32, INT64):  # From FP16, 63.99 would become 64.
        return False
    inputs = [value for value in edit.inputs_of(node) if edit.constant(value) is None]
    if node.op_type in EXACT and node.outputs[0].dtype != FLOAT:
        return False
    return any(value.dtype == FLOAT for value in inputs) and all(
        value.dtype != ir.DataType.FLOAT16 for value in node.outputs
    )
