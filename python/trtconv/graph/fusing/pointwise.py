"""Takes the maps from the sparse layers in which each row reads itself."""

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.rows.following import map_of
from trtconv.graph.rows.rowwise import row_inputs
from trtconv.operators import sparse

_UNIQUE = {sparse.SPARSE_SITES: 0, sparse.VOXELIZE: 1, sparse.HARD_VOXELIZE: 1}  # Which output has their sites.


def drop_pointwise_maps(model: ir.Model) -> None:
    """Of several rows at one site, a map names the first. So sites must be unique, or such rows be equal.

    A layer that gathers makes them equal, and row-wise nodes keep them so.
    """
    if not any(nodes.our_nodes(model, sparse.SPARSE_MAP)):
        return
    by_site: dict[ir.Value | None, ir.Value | None] = {}  # The sites of each tensor that has one value for a site.
    for node in edit.walk(model):
        is_layer = nodes.operator_of(node) in (sparse.SPARSE_CONV, sparse.SPARSE_POOL)
        if is_layer and (source := map_of(node)):
            sites, residual = source.inputs[1], nodes.get_input(node, "residual")
            if residual is None or by_site.get(residual) is sites:
                by_site[node.outputs[0]] = sites
            has_equal_rows = by_site.get(node.inputs[0]) is sites or _has_unique_sites(node, source)
            if has_equal_rows and _reads_own_site(node, source):
                nodes.set_input(node, "map", None)
        elif len(found := {by_site.get(value) for value in row_inputs(node)}) == 1:
            by_site[node.outputs[0]] = found.pop()


def _reads_own_site(layer: ir.Node, source: ir.Node) -> bool:
    counts = {nodes.get_input(source, "input_count"), nodes.get_input(source, "output_count")}
    return (
        nodes.operator_of(layer) is sparse.SPARSE_CONV
        and not any(nodes.get_input(layer, port) for port in ("order", "joined"))
        and source.inputs[0] is source.inputs[1]
        and counts == {nodes.get_input(layer, "count")}
        and sparse.is_pointwise(nodes.resolve(source).attributes)
    )


def _has_unique_sites(layer: ir.Node, source: ir.Node) -> bool:
    sites = edit.inputs_of(source)[0]
    maker = sites.producer()
    if maker is None or (operator := nodes.operator_of(maker)) not in _UNIQUE or operator is None:
        return False
    rows = [(edit.shape_of(value) or ())[:1] or None for value in (layer.inputs[0], sites)]
    is_whole = sites is maker.outputs[_UNIQUE[operator]] and nodes.get_input(source, "input_count") is maker.outputs[-2]
    return is_whole and edit.same_shape(*rows)
