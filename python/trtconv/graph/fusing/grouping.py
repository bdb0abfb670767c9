"""Joins layers that do not depend on each other into one plugin, which launches them together."""

import collections
from collections.abc import Hashable

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.operators.deformable import DEFORM_CONV
from trtconv.operators.groups import GROUP, MOST_MEMBERS, group_attributes
from trtconv.operators.masked import ACTIVE_PIXELS, MASKED_CONV
from trtconv.operators.sparse import SPARSE_MAP
from trtconv.operators.spec import DOMAIN
from trtconv.operators.volumetric import CONV, GROUP_STATISTICS


def _kind(node: ir.Node) -> Hashable | None:
    """What the members of a group have in common, or None for a layer that gains nothing from one."""
    operator, attributes = nodes.operator_of(node), edit.attributes_of(node)
    if operator is None or operator is GROUP or "input_types" not in attributes:
        return None
    ports = nodes.plugin_inputs(node)
    weight = edit.shape_of(ports.get("weight"))
    shared: Hashable
    if operator is SPARSE_MAP and "cells" not in ports:
        shared = ports["inputs"], ports.get("input_count")
    elif operator in (MASKED_CONV, DEFORM_CONV, CONV) and weight and len(attributes["strides"]) == 2:
        shared = weight, attributes["group"]
    elif operator in (ACTIVE_PIXELS, GROUP_STATISTICS):
        shared = None
    else:
        return None
    forms = {
        name: value if isinstance(value, str) else len(value) if isinstance(value, tuple | list) else 1
        for name, value in attributes.items()
    }
    return operator, shared, frozenset(forms.items())


def group_layers(model: ir.Model) -> None:
    """Layers with equally many groupable ones on the longest way to them cannot depend on each other."""
    model.graph.sort()
    depths: dict[ir.Node | None, int] = {}
    alike = collections.defaultdict(list)
    for node in model.graph:
        kind = _kind(node)
        depths[node] = max((depths.get(value.producer(), 0) for value in edit.read_by(node)), default=0) + bool(kind)
        if kind is not None:
            alike[depths[node], kind].append(node)
    for layers in alike.values():
        for first in range(0, len(layers) - 1, MOST_MEMBERS):
            _join(layers[first : first + MOST_MEMBERS])
    model.graph.sort()


def _join(members: list[ir.Node]) -> None:
    attributes = group_attributes(members[0].op_type, list(map(edit.attributes_of, members)))
    inputs = [value for member in members for value in edit.inputs_of(member)]
    outputs = [value for member in members for value in member.outputs]
    group = edit.Emitter(members[0]).node(GROUP.node_type, inputs, attributes, len(outputs), DOMAIN)
    group.name = " + ".join(member.name or "" for member in members)
    for old, new in zip(outputs, group.outputs, strict=True):
        edit.substitute(old, new)
