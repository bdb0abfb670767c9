"""Work that several layers would repeat, done once. These passes come when the types are settled."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.kinds import RESHAPES
from trtconv.graph.rows.following import map_of
from trtconv.graph.rows.padding import LARGEST
from trtconv.operators.int8 import SPARSE_CONV_INT8
from trtconv.operators.masked import ACTIVE_PIXELS, MASKED_CONV, MOST_BACKGROUND_TAPS
from trtconv.operators.packing import CHANNEL_ALIGNMENT
from trtconv.operators.shapes import is_static
from trtconv.operators.sparse import (
    HARD_VOXELIZE,
    SPARSE_CELLS,
    SPARSE_CONV,
    SPARSE_ORDER,
    SPARSE_SITES,
    VOXELIZE,
    order_pays,
)
from trtconv.signature import Profile

_LARGE_CLOUD = 150_000  # Rows, where nothing says how many there are.


def _weight_shape(node: ir.Node) -> Any:
    return edit.shape_of(nodes.get_input(node, "weight") or nodes.get_input(node, "packed_weight"))


def _columns_and_row_bytes(node: ir.Node) -> tuple[int, int]:
    columns, _, width = _weight_shape(node)
    padding = -width % CHANNEL_ALIGNMENT if nodes.operator_of(node) is SPARSE_CONV else 0
    return columns, (width + padding) * int((edit.inputs_of(node)[0].dtype or ir.DataType.FLOAT).itemsize)


def _largest_rows(value: ir.Value, profiles: Mapping[str, Profile]) -> int:
    """Of sites, or of the points that make them."""
    source = value.producer()
    is_cloud = source is not None and nodes.operator_of(source) in (VOXELIZE, HARD_VOXELIZE)
    value = edit.inputs_of(source)[0] if source and is_cloud else value
    name = edit.source_of(value, "Cast", *RESHAPES).name or ""
    shape = profiles[name][2] if name in profiles else edit.shape_of(value)
    return math.prod(shape[:-1]) if shape and is_static(shape) else _LARGE_CLOUD


def _usual_rows(layer: ir.Node, profiles: Mapping[str, Profile]) -> int:
    """A guess. The points of a scan lie on surfaces, so a stride of two leaves about a third of the sites."""
    count, source, share = nodes.get_input(layer, "count"), map_of(layer), 1.0
    maker = count.producer() if count else None
    if maker and nodes.operator_of(maker) in (SPARSE_SITES, SPARSE_CELLS):
        sites = maker.outputs[0]
    else:
        sites = edit.inputs_of(source)[1] if source else edit.inputs_of(layer)[0]
    while (source := sites.producer()) and nodes.operator_of(source) in (SPARSE_SITES, SPARSE_CELLS):
        factor = 3 if max(source.attributes.get_ints("strides", (1,))) > 1 else 1
        share *= factor if source.attributes.get_int("transposed") else 1 / factor
        sites = edit.inputs_of(source)[0]
    return min(max(round(share * _largest_rows(sites, profiles)), 1), LARGEST)


def sort_maps(model: ir.Model, profiles: Mapping[str, Profile]) -> None:
    """Tells each sparse layer its usual rows, and gives those that share a map one order of them, where that pays."""
    sharing = collections.defaultdict(list)
    for node, _ in nodes.our_nodes(model, SPARSE_CONV, SPARSE_CONV_INT8):
        nodes.set_attributes(node, usual_rows=nodes.own_attributes(node)["usual_rows"] or _usual_rows(node, profiles))
        if nodes.get_input(node, "order") is None and _weight_shape(node):
            sharing[nodes.get_input(node, "map"), nodes.get_input(node, "count"), node.graph].append(node)
    for (neighbours, count, _), layers in sharing.items():
        taps = _weight_shape(layers[0])[1]
        if neighbours is None or neighbours.shape is None or neighbours.shape[0] != taps:
            continue
        if order_pays(taps, nodes.own_attributes(layers[0])["usual_rows"], map(_columns_and_row_bytes, layers)):
            (order,) = nodes.emit_node(
                edit.Emitter(layers[0]), SPARSE_ORDER, map=neighbours, count=count, sorts_all=1
            ).outputs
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
