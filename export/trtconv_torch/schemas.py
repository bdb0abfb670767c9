"""Tells ONNX of our nodes and markers, since PyTorch's exporter writes only nodes that have a schema."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.defs import OpSchema

from trtconv.graph.nodes import COUNTED, IN_BATCH, MARKER_DOMAIN
from trtconv.operators import OPERATORS
from trtconv.operators.spec import DOMAIN, item_type
from trtconv_torch.markers import STATE_INPUT

_KINDS = {int: OpSchema.AttrType.INT, float: OpSchema.AttrType.FLOAT, str: OpSchema.AttrType.STRING}
_LISTS = {int: OpSchema.AttrType.INTS, float: OpSchema.AttrType.FLOATS}
# ONNX's checker goes by these schemas too, and may be given a file with a precision.
_ADDED = {
    "version": 0,
    "arithmetic": "",
    "input_types": (),
    "tactic": "",
    "input_channels": 0,
    "output_channels": 0,
    "depthwise": 0,
    "kernel_shape": (),
}
_registering = threading.Lock()


def register_schemas() -> None:
    with _registering:  # A cache alone would let two threads start.
        _register_once()


@functools.cache
def _register_once() -> None:
    for operator in OPERATORS:
        inputs, outputs = ([port.name for port in ports] for ports in (operator.inputs, operator.outputs))
        _register(operator.node_type, DOMAIN, inputs, outputs, {**_ADDED, **operator.defaults})
    for marker in (COUNTED, IN_BATCH, STATE_INPUT):
        _register(marker, MARKER_DOMAIN, ["rows", "number"], ["output"], {})


def _register(name: str, domain: str, inputs: Sequence[str], outputs: Sequence[str], given: Mapping[str, Any]) -> None:
    optional, types = OpSchema.FormalParameterOption.Optional, list(onnx.defs.get_schema("Shape").inputs[0].types)
    ports = [
        OpSchema.FormalParameter(port, f"T{i}", param_option=optional) for i, port in enumerate((*inputs, *outputs))
    ]
    kinds = {key: _LISTS[item_type(x)] if isinstance(x, tuple) else _KINDS[type(x)] for key, x in given.items()}
    schema = OpSchema(
        name,
        domain,
        1,
        inputs=ports[: len(inputs)],
        outputs=ports[len(inputs) :],
        type_constraints=[(port.type_str, types, "") for port in ports],
        attributes=[OpSchema.Attribute(key, kind, required=False) for key, kind in kinds.items()],
    )
    onnx.defs.register_schema(schema)
