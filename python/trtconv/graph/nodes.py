"""Our own nodes in an ONNX graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import onnx_ir as ir

from trtconv.errors import Error, located
from trtconv.graph import edit
from trtconv.operators import BY_NODE_TYPE
from trtconv.operators.shapes import Shape, unknown_shape
from trtconv.operators.spec import DOMAIN, Operator, ResolvedNode, Role

# In a model's metadata once its nodes have been given a precision and their weights are packed.
PRECISION_KEY = "trtconv.precision"
# Nodes by which the exporter states what only the model knows. Each passes its first input on, and none reaches a file.
MARKER_DOMAIN = "trtconv.markers"
COUNTED = "Counted"  # (rows, count): only so many rows are real.
IN_BATCH = "InBatch"  # (coordinates, batch size): a real row's frame beyond that batch is an error.


def precision_of(model: ir.Model) -> str | None:
    return model.metadata_props.get(PRECISION_KEY)


def require_portable(model: ir.Model) -> None:
    if settled := precision_of(model):
        raise Error(f"the file was converted for {settled} engines, and serves nothing else. Use the original.")


def at_layer(node: ir.Node) -> AbstractContextManager[None]:
    return located(f"layer '{node.name}' ({node.op_type})")


def operator_of(node: ir.Node | None) -> Operator | None:
    return BY_NODE_TYPE.get(node.op_type) if node is not None and node.domain == DOMAIN else None


def our_nodes(model: ir.Model, *wanted: Operator) -> Iterator[tuple[ir.Node, Operator]]:
    for node in edit.walk(model):
        operator = operator_of(node)
        if operator and (not wanted or operator in wanted):
            yield node, operator


def check_versions(model: ir.Model) -> None:
    for node in (node for node in edit.walk(model) if node.domain == DOMAIN):
        operator, version = operator_of(node), edit.attributes_of(node).get("version", 1)
        with at_layer(node):
            if operator is None:
                raise Error("this trtconv has no such operator. Upgrade trtconv.")
            if not operator.portable and not precision_of(model):
                raise Error("it belongs in a file that was converted for a precision. Use the original.")
            newest = operator.version
            if not isinstance(version, int) or version > newest:
                raise Error(f"the node has version {version}, and this trtconv reads up to {newest}. Upgrade trtconv.")


def get_input(node: ir.Node, port: str) -> ir.Value | None:
    operator = BY_NODE_TYPE[node.op_type]
    return edit.input_at(node, operator.port(port)) if operator.has_port(port) else None


def plugin_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """By their ports' names, for a node with a precision, which leaves no gaps between its inputs."""
    types = [kind or None for kind in node.attributes.get_ints("input_types", ())]
    return dict(zip(BY_NODE_TYPE[node.op_type].present(types), edit.inputs_of(node), strict=True))


def set_input(node: ir.Node, port: str, value: ir.Value | None) -> None:
    index = BY_NODE_TYPE[node.op_type].port(port)
    previous = edit.input_at(node, index)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
    edit.discard(previous.producer() if previous is not None else None)
    set_attributes(node)


def set_attributes(node: ir.Node, **values: Any) -> None:
    """Changes a portable node, which an earlier release may have written."""
    edit.set_attributes(node, **values, version=BY_NODE_TYPE[node.op_type].version)


def own_attributes(node: ir.Node) -> dict[str, Any]:
    """The operator's attributes, with their defaults."""
    given = {name: value for name, value in edit.attributes_of(node).items() if name != "version"}
    return BY_NODE_TYPE[node.op_type].complete(given)


def emit_node(emit: edit.Emitter, operator: Operator, **arguments: Any) -> ir.Node:
    """Adds one of our nodes, from its inputs and attributes by name."""
    inputs = [arguments.pop(port.name, None) for port in operator.inputs]
    while inputs[-1] is None:
        inputs.pop()
    return emit.node(operator.node_type, inputs, operator.node_attributes(arguments), len(operator.outputs), DOMAIN)


def emit_plugin(
    emit: edit.Emitter, operator: Operator, arithmetic: str, inputs: Mapping[str, ir.Value], **attributes: Any
) -> ir.Node:
    """Adds a node with a precision, for an operator without weights to pack. The inputs are in their ports' order."""
    types = operator.input_types({port: int(value.dtype or 0) for port, value in inputs.items()})
    attributes = operator.node_attributes(attributes) | {"arithmetic": arithmetic, "input_types": types}
    return emit.node(operator.node_type, list(inputs.values()), attributes, len(operator.outputs), DOMAIN)


def replace_node(old: ir.Node, operator: Operator, **arguments: Any) -> ir.Node:
    """Puts one of our nodes in the place of `old`, under its name."""
    node = emit_node(edit.Emitter(old), operator, **arguments)
    node.name = old.name
    edit.substitute(old.outputs[0], node.outputs[0])
    return node


def resolve(node: ir.Node, shapes: Sequence[Shape | None] | None = None) -> ResolvedNode:
    """Checks the node against its inputs' shapes. A rank that is lost after another plugin is that of the weight."""
    operator, shapes = BY_NODE_TYPE[node.op_type], list(shapes or map(edit.shape_of, node.inputs))
    with at_layer(node):
        for index, (port, value) in enumerate(zip(operator.inputs, node.inputs, strict=False)):
            if value is not None and shapes[index] is None:
                rank = edit.rank_of(get_input(node, "weight")) * (port.role in (Role.FEATURES, Role.POSITIONS))
                if not rank:
                    raise Error("the shapes of its inputs cannot be worked out. Add them to the file's value_info.")
                shapes[index] = unknown_shape(rank)
        if len(node.outputs) != len(operator.outputs):
            raise Error(f"it has {len(node.outputs)} outputs instead of {len(operator.outputs)}.")
        for port, value in zip(operator.inputs, node.inputs, strict=False):
            if port.role != Role.INDICES and value is not None and value.dtype and not value.dtype.is_floating_point():
                raise Error(f"{port.name} holds {value.dtype.name}, but must hold floats.")
        return operator.resolve(shapes, own_attributes(node))
