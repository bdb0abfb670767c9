"""Work that several layers would repeat, done once. These passes come when the types are settled."""

import collections
from typing import Any

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.operators.int8 import SPARSE_CONV_INT8
from trtconv.operators.masked import ACTIVE_PIXELS, MASKED_CONV, MOST_BACKGROUND_TAPS
from trtconv.operators.packing import CHANNEL_ALIGNMENT
from trtconv.operators.sparse import SPARSE_CONV, SPARSE_ORDER, order_pays


def _weight_shape(node: ir.Node) -> Any:
    return edit.shape_of(nodes.get_input(node, "weight") or nodes.get_input(node, "packed_weight"))


def _columns_and_row_bytes(node: ir.Node) -> tuple[int, int]:
    columns, _, width = _weight_shape(node)
    padding = -width % CHANNEL_ALIGNMENT if nodes.operator_of(node) is SPARSE_CONV else 0
    return columns, (width + padding) * int((edit.inputs_of(node)[0].dtype or ir.DataType.FLOAT).itemsize)


def sort_maps(model: ir.Model) -> None:
    """Gives the sparse layers that share a map one order of its rows, where that pays."""
    sharing = collections.defaultdict(list)
    for node, _ in nodes.our_nodes(model, SPARSE_CONV, SPARSE_CONV_INT8):
        if nodes.get_input(node, "order") is None and _weight_shape(node):
            sharing[nodes.get_input(node, "map"), nodes.get_input(node, "count"), node.graph].append(node)
    for (neighbours, count, _), layers in sharing.items():
        taps = _weight_shape(layers[0])[1]
        if neighbours is None or neighbours.shape is None or neighbours.shape[0] != taps:
            continue
        if order_pays(taps, map(_columns_and_row_bytes, layers)):
            (order,) = nodes.emit_node(edit.Emitter(layers[0]), SPARSE_ORDER, map=neighbours, count=count).outputs
            order.dtype, order.shape = ir.DataType.INT32, ir.Shape([taps + 2, neighbours.shape[1]])
            for layer in layers:
                nodes.set_input(layer, "order", order)


def _inactive_values(node: ir.Node) -> tuple[Any, ...]:
    """All that decides them."""
    attributes = nodes.own_attributes(node)
    inputs = (nodes.get_input(node, port) for port in ("pixels", "count", "residual"))
    return *inputs, _weight_shape(node)[0], *(attributes[name] for name in ("fill", "activation", "alpha"))


def _takes_a_background(reader: ir.Node, index: int) -> bool:
    if nodes.operator_of(reader) is not MASKED_CONV or index != 0 or nodes.get_input(reader, "background") is not None:
        return False
    *_, height, width = _weight_shape(reader)
    return bool(height * width <= MOST_BACKGROUND_TAPS)


def fill_once(model: ir.Model) -> None:
    """In a chain of masked layers whose inactive pixels are the same, only the first writes them."""
    for node, _ in nodes.our_nodes(model, MASKED_CONV):
        output, before = node.outputs[0], edit.inputs_of(node)[0].producer()
        lister = edit.inputs_of(node)[1].producer()
        if (
            before is None
            or lister is None
            or (nodes.operator_of(before), nodes.operator_of(lister)) != (MASKED_CONV, ACTIVE_PIXELS)
            or edit.inputs_of(node)[1:3] != list(lister.outputs)
            or output.is_graph_output()
            or _inactive_values(before) != _inactive_values(node)
            or not all(_takes_a_background(*use) for use in output.uses())
        ):
            continue
        background = before.outputs[0] if nodes.own_attributes(before)["fills"] else nodes.get_input(node, "background")
        if background is None:
            continue
        nodes.set_attributes(node, fills=0)
        for reader in output.consumers():
            nodes.set_input(reader, "input_mask", lister.inputs[0])
            nodes.set_input(reader, "background", background)
