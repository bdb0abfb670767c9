"""`inspect`: what an ONNX file or an engine holds."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir

from trtconv import limits
from trtconv.building import network
from trtconv.building.backend import get_backend
from trtconv.errors import Error
from trtconv.files import PathLike, read_bytes
from trtconv.graph import canonicalize, edit, nodes, pipeline
from trtconv.graph.fusing import reasons
from trtconv.graph.lowering import quirks
from trtconv.graph.pipeline import Settings
from trtconv.graph.precision import rules
from trtconv.onnx_files.model_file import load_model
from trtconv.operators.groups import GROUP
from trtconv.profiles import format_ranges
from trtconv.runtime import plan_file
from trtconv.runtime.layers import layers_of
from trtconv.runtime.loading import is_onnx
from trtconv.signature import TensorSpec, format_shape, specs_of

FORMAT_VERSION = 1


def inspect(path: PathLike, plugin_libs: Iterable[PathLike]) -> dict[str, Any]:
    report: dict[str, Any] = {"format": "trtconv.inspect", "version": FORMAT_VERSION}
    report |= {"notes": [], "problems": [], "in_fp32": []}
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
        pipeline.make_portable(model, Settings())
        in_fp32 = {} if nodes.precision_of(model) else rules.explain(model)
        report["in_fp32"] = [{"layer": node.name, "reason": reason} for node, reason in in_fp32.items()]
    except Error as error:
        report["problems"].append(str(error))
        model = load_model(path)
    report["inputs"], report["outputs"] = _ports(specs_of(model.graph.inputs)), _ports(specs_of(model.graph.outputs))
    report["limits"] = [str(limit) for limit in limits.of_model(model)]
    report["layers"] = [
        {"name": node.name, "type": node.op_type, "plugin": not canonicalize.is_standard(node), "fused": _fused(node)}
        for node in edit.walk(model)
    ]
    report["not_fused"] = [
        {"layer": node.name, "fold": fold, "reason": reason}
        for node in edit.walk(model)
        for fold, reason in reasons.of(node).items()
    ]
    if settled := nodes.precision_of(model):
        report["notes"].append(f"It was converted for {settled}.")
    if not report["problems"]:
        _try_parser(model, settled or "fp32", plugin_libs, report)


def _fused(node: ir.Node) -> list[str]:
    operator, attributes = nodes.operator_of(node), edit.attributes_of(node)
    if operator is None or operator is GROUP:
        return []
    given = attributes.get("input_types") or [value is not None for value in node.inputs]
    present = {port.name for port, flag in zip(operator.inputs, given, strict=False) if flag}
    labels = {"joint_mask": "offset split", "mask_sigmoid": "mask sigmoid"}
    fused = [label for name, label in labels.items() if attributes.get(name)]
    fused += [name for name in ("scale", "bias", "residual") if name in present]
    activation = attributes.get("activation", "none")
    return fused if activation == "none" else [*fused, activation]


def _try_parser(model: ir.Model, precision: str, plugin_libs: Iterable[PathLike], report: dict[str, Any]) -> None:
    try:
        backend = get_backend(plugin_libs)
        backend.require_builder()
    except Error as error:
        report["notes"].append(f"Standard layers were not checked, since {error}")
        report["problems"] += network.missing_plugins(model, lambda _: False) + quirks.obstacles(model, quirks.ANY)
        return
    try:
        pipeline.make_for_engine(model, Settings(precision, target=backend.target))
        backend.with_builder(lambda builder: bool(network.parse(backend, builder, model)))
        report["notes"].append(f"The parser of {backend.name} accepts it.")
    except Error as error:
        report["problems"] += str(error).split("\n\n")


def _inspect_engine(path: PathLike, plugin_libs: Iterable[PathLike], report: dict[str, Any]) -> None:
    plan = read_bytes(path)
    plan_file.require_loadable(plan, str(path))
    backend = get_backend(plugin_libs)
    engine = plan_file.deserialise(backend, backend.runtime(), plan, str(path))
    inputs, outputs, profiles = plan_file.read_specs(backend, engine)
    report["inputs"], report["outputs"] = _ports(inputs), _ports(outputs)
    if len(profiles) > 1:
        report["notes"].append(f"It has {len(profiles)} optimization profiles: {format_ranges(profiles)}.")
    report["limits"], report["not_fused"] = [str(limit) for limit in limits.of_engine(engine.name)], []
    report["layers"] = layers_of(backend, engine)
