"""Gives the sparse levels on a bounded grid a bitmap in place of a hash table, wherever no result can change.

A level's rows then come sorted by cell, and only the frames of a known batch have any. So nothing but sparse layers and
row-wise nodes may read the level. Its frames must come from a voxelisation, or else end in dense tensors, which leave
the others out anyway.
"""

import math
from typing import Any

import onnx_ir as ir

from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.rows.rowwise import feature_inputs, row_inputs
from trtconv.operators import sparse
from trtconv.operators.sparse import SPARSE_CELLS, SPARSE_CONV, SPARSE_MAP, SPARSE_POOL, SPARSE_SITES, TO_DENSE
from trtconv.operators.spec import Operator

# Beyond these, clearing and counting the bits costs more than a hash table of the usual clouds.
_MOST_FRAME_CELLS, _MOST_CELLS = 2**27, 2**30


def _readers(value: ir.Value, operator: Operator, port: str) -> list[ir.Node]:
    found = value.uses()
    return [node for node, index in found if nodes.operator_of(node) is operator and index == operator.port(port)]


def _clouds(sites: ir.Value) -> int | None:
    """How many frames these sites can be in, if a voxelisation says so."""
    while (source := sites.producer()) and nodes.operator_of(source) is SPARSE_SITES:
        sites = edit.inputs_of(source)[0]
    if source is None or nodes.operator_of(source) not in (sparse.VOXELIZE, sparse.HARD_VOXELIZE):
        return None
    clouds = (edit.shape_of(source.inputs[0]) or (None,))[0]
    return clouds if isinstance(clouds, int) and sites is source.outputs[1] else None


def _fits(frames: int, node: ir.Node) -> bool:
    cells = math.prod(grid) if len(grid := node.attributes.get_ints("spatial_shape", ())) in (2, 3) else 0
    return 0 < cells <= _MOST_FRAME_CELLS and 0 < frames * cells <= _MOST_CELLS


def _hides_its_order(level: ir.Node) -> bool:
    """Whether all that reads the level would give the same with its rows in another order."""
    sites, count = level.outputs[:2]
    rows: list[ir.Value] = []
    allowed: list[tuple[ir.Node, ir.Value]] = []  # Each must read rows of the level, and nothing else may.
    for node, index in (*sites.uses(), *count.uses()):
        if (operator := nodes.operator_of(node)) is None or node.graph is not level.graph:
            return False
        port = operator.inputs[index]
        if node.inputs[index] is count or port.name == "like":
            continue
        if operator not in (SPARSE_MAP, SPARSE_SITES, TO_DENSE) or not port.rows:
            return False
        if nodes.get_input(node, port.rows.port) is not count:
            return False
        if operator is TO_DENSE:
            allowed.append((node, edit.inputs_of(node)[0]))
        elif operator is SPARSE_MAP:
            layers = [*_readers(node.outputs[0], SPARSE_CONV, "map"), *_readers(node.outputs[0], SPARSE_POOL, "map")]
            if len(layers) != len(node.outputs[0].uses()) or node.outputs[0].is_graph_output():
                return False
            for layer in layers:
                rows += layer.outputs if port.name == "outputs" else ()
                ports = feature_inputs(layer).items()
                allowed += [(layer, x) for name, x in ports if (name == "residual") == (port.name == "outputs")]
    for value in rows:  # It grows.
        for node in value.consumers():
            if (read := row_inputs(node)) and node.outputs[0] not in rows:
                rows.append(node.outputs[0])
                allowed += [(node, x) for x in read]
    uses = [(node, value) for value in rows for node, _ in value.uses()]
    is_shown = any(value.is_graph_output() for value in (sites, count, *rows))
    return not is_shown and len(uses) == len(allowed) and set(uses) == set(allowed)


def bounded_levels(model: ir.Model) -> dict[ir.Node, int]:
    """The SparseSites nodes that can have a bitmap, and its frames."""
    found = [node for node, _ in nodes.our_nodes(model, SPARSE_SITES) if nodes.own_attributes(node)["rule"] == "spconv"]
    levels = {node.outputs[0]: node for node in found if _hides_its_order(node)}
    dense = [node for sites in levels for node in _readers(sites, TO_DENSE, "coordinates")]
    batches = [nodes.own_attributes(node)["batch_size"] for node in dense]
    frames = max([0, *batches, *(_clouds(sites) or 0 for sites in levels)])

    def holds(sites: ir.Value) -> bool:
        """A coarser level's order follows this one's, and a level with more frames would miss those here."""
        reached = [node.outputs[0] for node in _readers(sites, SPARSE_SITES, "coordinates")]
        if _clouds(sites) is None:
            reached += [edit.inputs_of(node)[1] for node in _readers(sites, SPARSE_MAP, "inputs")]
        return _fits(frames, levels[sites]) and all(other in levels for other in reached)

    while failed := [sites for sites in levels if not holds(sites)]:
        levels = {sites: node for sites, node in levels.items() if sites not in failed}
    return dict.fromkeys(levels.values(), frames)


def use_bitmaps(model: ir.Model) -> None:
    """The capacities must be settled."""
    for node, frames in bounded_levels(model).items():
        attributes = nodes.own_attributes(node) | {"batch_size": frames}
        # A file of the first version has twice the rows of another tensor.
        capacity = attributes["capacity"] or (edit.shape_of(node.outputs[0]) or (None,))[0]
        if not isinstance(capacity, int):
            continue
        del attributes["rule"]
        made = _emit_cells(node, node.inputs[0], nodes.get_input(node, "count"), **attributes | {"capacity": capacity})
        made.name = node.name
        for old, new in zip(node.outputs, (made.outputs[0], *made.outputs[2:]), strict=True):
            edit.substitute(old, new)
        _search_cells(made, made.outputs[0], made.outputs[2])
    for node, _ in nodes.our_nodes(model, sparse.VOXELIZE, sparse.HARD_VOXELIZE):
        sites, count, frames = node.outputs[1], node.outputs[-2], _clouds(node.outputs[1]) or 0
        maps, attributes = _readers(sites, SPARSE_MAP, "inputs"), nodes.own_attributes(node)
        if maps and maps[0].graph is node.graph and _fits(frames, node) and not attributes.get("keep_voxels"):
            grid = {"spatial_shape": attributes["spatial_shape"], "batch_size": frames, "kernel_shape": (1, 1, 1)}
            _search_cells(_emit_cells(maps[0], sites, count, **grid, is_sorted=1), sites, count)
    model.graph.sort()
    canonicalize.finish(model)


def _emit_cells(place: ir.Node, sites: ir.Value | None, count: ir.Value | None, /, **attributes: Any) -> ir.Node:
    node = nodes.emit_node(edit.Emitter(place), SPARSE_CELLS, coordinates=sites, count=count, **attributes)
    for value, shape in zip(node.outputs, nodes.resolve(node).output_shapes, strict=True):
        value.dtype = ir.DataType.INT32
        edit.set_shape(value, shape)
    return node


def _search_cells(cells: ir.Node, sites: ir.Value, count: ir.Value) -> None:
    """In the maps from these sites."""
    grid = {name: nodes.own_attributes(cells)[name] for name in ("spatial_shape", "batch_size")}
    for node in _readers(sites, SPARSE_MAP, "inputs"):
        if nodes.get_input(node, "input_count") is not count or node.graph is not cells.graph:
            continue
        nodes.set_input(node, "cells", cells.outputs[1])
        nodes.set_attributes(node, **grid)
        neighbours = node.outputs[0]
        layers = [x for x in _readers(neighbours, SPARSE_CONV, "map") if nodes.get_input(x, "order") is None]
        is_private = len(layers) == len(neighbours.uses()) and not neighbours.is_graph_output()
        is_narrow = all(sparse.lines_pay(edit.shape_of(nodes.get_input(layer, "weight"))) for layer in layers)
        if is_private and is_narrow and sparse.has_lines(nodes.resolve(node).attributes):
            for each in (node, *layers):
                nodes.set_attributes(each, lines=1)
            edit.set_shape(neighbours, nodes.resolve(node).output_shapes[0])
