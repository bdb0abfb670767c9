"""`inspect`: what an ONNX file or an engine holds."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir

from trtconv import converter
from trtconv.building import network
from trtconv.building.backend import get_backend
from trtconv.building.plan import require_builder
from trtconv.errors import Error
from trtconv.files import PathLike, read_bytes
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.model_file import load_model
from trtconv.runtime import plan_file
from trtconv.runtime.loading import is_onnx
from trtconv.signature import TensorSpec, format_shape, specs_of

FORMAT_VERSION = 1


def inspect(path: PathLike, plugin_libs: Iterable[PathLike]) -> dict[str, Any]:
    report: dict[str, Any] = {"format": "trtconv.inspect", "version": FORMAT_VERSION, "notes": [], "problems": []}
    (_inspect_onnx if is_onnx(path) else _inspect_engine)(path, plugin_libs, report)
    return report


def _ports(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {
            "name": spec.name,
            "dtype": str(spec.dtype),
            "shape": "unknown" if spec.shape is None else format_shape(spec.shape),
            "profile": spec.profile and [format_shape(shape) for shape in spec.profile],
        }
        for spec in specs.values()
    ]


def _inspect_onnx(path: PathLike, plugin_libs: Iterable[PathLike], report: dict[str, Any]) -> None:
    model = load_model(path)
    try:
        converter.rewrite(model, "auto")
    except Error as error:
        report["problems"].append(str(error))
        model = load_model(path)
    report["inputs"], report["outputs"] = _ports(specs_of(model.graph.inputs)), _ports(specs_of(model.graph.outputs))
    report["layers"] = [
        {"name": node.name, "type": node.op_type, "plugin": not canonicalize.is_standard(node), "fused": _fused(node)}
        for node in edit.walk(model)
    ]
    if settled := model.metadata_props.get(nodes.PRECISION_KEY):
        report["notes"].append(f"It was converted for {settled}.")
    if not report["problems"]:
        _try_parser(model, settled or "fp32", plugin_libs, report)


def _fused(node: ir.Node) -> list[str]:
    operator, attributes = nodes.operator_of(node), edit.attributes_of(node)
    if operator is None:
        return []
    given = attributes.get("input_types") or [value is not None for value in node.inputs]
    present = {port.name for port, flag in zip(operator.inputs, given, strict=False) if flag}
    labels = {"joint_mask": "offset split", "mask_sigmoid": "mask sigmoid"}
    fused = [label for name, label in labels.items() if attributes.get(name)]
    fused += [name for name in ("scale", "bias", "residual") if name in present]
    return fused + [attributes["activation"]] * (attributes.get("activation", "none") != "none")


def _try_parser(model: ir.Model, precision: str, plugin_libs: Iterable[PathLike], report: dict[str, Any]) -> None:
    try:
        backend = get_backend(plugin_libs)
        require_builder(backend)
    except Error as error:
        report["notes"].append(f"Standard layers were not checked, since {error}")
        report["problems"] += network.missing_plugins(model, lambda _: False)
        return
    builder = backend.trt.Builder(backend.logger)
    try:
        converter.prepare(model, precision, tensorrt8=backend.is_8)
        network.parse(backend, builder, model)
        report["notes"].append(f"The parser of {backend.name} accepts it.")
    except Error as error:
        report["problems"] += str(error).split("\n\n")


def _inspect_engine(path: PathLike, plugin_libs: Iterable[PathLike], report: dict[str, Any]) -> None:
    plan = read_bytes(path)
    plan_file.require_loadable(plan, str(path))
    backend = get_backend(plugin_libs)
    runtime = backend.trt.Runtime(backend.logger)
    engine = plan_file.deserialise(backend, runtime, plan, str(path))
    report["inputs"], report["outputs"] = map(_ports, plan_file.read_specs(backend, engine))
    inspector = engine.create_engine_inspector()
    report["layers"] = []
    for entry in json.loads(inspector.get_engine_information(backend.trt.LayerInformationFormat.JSON))["Layers"]:
        entry = {"Name": entry} if isinstance(entry, str) else entry  # An engine built without details has only names.
        name, *fused = entry["Name"].split(" + ")
        kind = entry.get("LayerType", "")
        layer = {"name": name, "type": entry.get("PluginType", kind), "plugin": "Plugin" in kind, "fused": fused}
        for side in ("Inputs", "Outputs"):
            layer[side.lower()] = [
                {"name": tensor["Name"], "format": tensor.get("Format/Datatype", "")} for tensor in entry.get(side, ())
            ]
        report["layers"].append(layer)
