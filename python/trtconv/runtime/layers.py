"""An engine's layers, and what its time goes to: plugins, reformats, or TensorRT's other layers."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from trtconv.building.backend import Backend

KINDS = ("plugin", "reformat", "other")
_COMPILER_SUFFIX = re.compile(r"_myl\d+_\d+$")


def layers_of(backend: Backend, engine: Any) -> list[dict[str, Any]]:
    inspector = engine.create_engine_inspector()
    return engine_layers(inspector.get_engine_information(backend.trt.LayerInformationFormat.JSON))


def engine_layers(information: str) -> list[dict[str, Any]]:
    """From the engine inspector's JSON. TensorRT 11 and RTX call a plugin a custom layer, and add to its name."""
    layers = []
    for entry in json.loads(information)["Layers"]:
        entry = {"Name": entry} if isinstance(entry, str) else entry  # An engine built without details has only names.
        name, *fused = _COMPILER_SUFFIX.sub("", entry["Name"]).split(" + ")
        kind = entry.get("LayerType", "")
        is_plugin = "plugin" in kind.lower() or kind == "custom_layer"
        layer = {"name": name, "type": entry.get("PluginType", kind), "plugin": is_plugin, "fused": fused}
        for side in ("Inputs", "Outputs"):
            layer[side.lower()] = [
                {"name": tensor["Name"], "format": _format(tensor)} for tensor in entry.get(side, ())
            ]
        layers.append(layer)
    return layers


def _format(tensor: Mapping[str, Any]) -> str:
    return " ".join(tensor[key] for key in ("Format/Datatype", "Format", "Datatype") if tensor.get(key))


def with_kinds(milliseconds: Mapping[str, float], layers: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The profiler's layers, each with its name, its time and one of `KINDS`."""
    kinds = {" + ".join((layer["name"], *layer["fused"])): _kind(layer) for layer in layers}
    return [
        {"name": name, "ms": time, "kind": kinds.get(_COMPILER_SUFFIX.sub("", name), "other")}
        for name, time in milliseconds.items()
    ]


def _kind(layer: Mapping[str, Any]) -> str:
    is_copy = layer["type"] in ("Reformat", "NoOp") or layer["name"].startswith("Reformatting CopyNode")
    return "plugin" if layer["plugin"] else "reformat" if is_copy else "other"


def shares(timed: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Each kind's part of the layers' times together."""
    totals = dict.fromkeys(KINDS, 0.0)
    for layer in timed:
        totals[layer["kind"]] += layer["ms"]
    return {kind: time / (sum(totals.values()) or 1) for kind, time in totals.items()}
