"""Sparse tensors in a graph have capacity for more rows than are real, and a count says how many are.

The count is a fact of the graph: it is followed from the node that makes it to every consumer of those rows. Each of
our nodes is given it, a standard node keeps rows apart or is rewritten, and an output gets a second one that holds it.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import TopologicalSortPass

from trtconv import limits
from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.folding import axes
from trtconv.graph.folding.constants import fold_constants
from trtconv.graph.folding.sizes import Sizes
from trtconv.graph.nodes import COUNTED, IN_BATCH, MARKER_DOMAIN
from trtconv.graph.rows import boxes
from trtconv.graph.rows.following import SELECTING, Follower, counts_rows, has_sparse_rows, map_of
from trtconv.graph.rows.padding import SEES_PADDING, RowEmitter, add_output
from trtconv.graph.rows.sizes import RowSizes
from trtconv.operators import sparse
from trtconv.signature import BATCH_SUFFIX, OVERFLOW_SUFFIX


def attach_counts(model: ir.Model) -> None:
    """Gives every consumer of padded rows its count, and adds outputs for counts and for flags of overflow."""
    if not has_sparse_rows(model):
        return
    if on_rows := _boxes_of_sparse_rows(model):
        canonicalize.raise_opset(model, boxes.OPSET)
        boxes.adopt_standard_nodes(model, on_rows)
    # Before a sparse layer, a size that depends on the data becomes a capacity and a count.
    upstream = edit.ancestors(node.outputs[0] for node in edit.walk(model) if counts_rows(node))
    # Unless the file has nodes that were written for it as it is.
    upstream -= edit.ancestors(node.outputs[0] for node in edit.walk(model) if SEES_PADDING in node.metadata_props)
    follower = Follower(model, lambda node: edit.is_op(node, *SELECTING) and not upstream.isdisjoint(node.outputs))
    follower.count_outputs()
    for node, operator in nodes.our_nodes(model, sparse.SPARSE_SITES, sparse.VOXELIZE, sparse.HARD_VOXELIZE):
        attributes = nodes.own_attributes(node)
        if sparse.has_capacity(attributes) if operator is sparse.SPARSE_SITES else attributes["capacity"]:
            add_output(model, f"{node.name}{OVERFLOW_SUFFIX}", node.outputs[-1])
    for node, _ in nodes.our_nodes(model, sparse.SPARSE_CELLS):
        if node.attributes.get_int("capacity") or not node.attributes.get_int("is_sorted"):
            add_output(model, f"{node.name}{OVERFLOW_SUFFIX}", node.outputs[-1])
    _add_batch_flags(model, follower)
    if follower.close():  # While the markers are there, no constant is made of a capacity.
        TopologicalSortPass()(model)
        canonicalize.finish(model)
        fold_constants(model)
    for node in _markers(model, COUNTED, IN_BATCH):
        source, marked = edit.inputs_of(node)[0], node.outputs[0]
        if marked.is_graph_output():
            edit.substitute(marked, edit.Emitter(node)("Identity", source))
        else:
            marked.replace_all_uses_with(source)
            edit.discard(node)


def _boxes_of_sparse_rows(model: ir.Model) -> set[str | None]:
    """The names of the suppressions that such rows reach without being made dense, as in a fully sparse detector."""
    reached: set[ir.Value] = set()
    for node in edit.walk(model):
        if node.domain == MARKER_DOMAIN or counts_rows(node) or not reached.isdisjoint(node.inputs):
            reached.update(() if nodes.operator_of(node) is sparse.TO_DENSE else node.outputs)
    return {node.name for node in edit.walk(model, "NonMaxSuppression") if node.outputs[0] in reached}


def _markers(model: ir.Model, *kinds: str) -> list[ir.Node]:
    return [node for node in edit.walk(model) if node.domain == MARKER_DOMAIN and node.op_type in kinds]


def _keeps_frames(node: ir.Node, sizes: RowSizes) -> bool:
    """A strided layer does, and so does a marker of a count that its rows have anyway."""
    if node.domain != MARKER_DOMAIN or sizes.axis(node.inputs[0]) is None:
        return nodes.operator_of(node) is sparse.SPARSE_SITES
    return sizes.shape(node.inputs[0]) == sizes.shape(node.outputs[0])


def _add_batch_flags(model: ir.Model, follower: Follower) -> None:
    """For each dense tensor whose batch may be too small: zero, or the batch size that the real rows need."""
    seen = set()
    for marker in _markers(model, IN_BATCH):
        sites, size = edit.inputs_of(marker)[0], int(np.asarray(edit.constant(marker.inputs[1])).item())
        while (source := sites.producer()) and _keeps_frames(source, follower.sizes):
            sites = edit.inputs_of(source)[0]
        if source is not None and nodes.operator_of(source) in (sparse.VOXELIZE, sparse.HARD_VOXELIZE):
            clouds = (edit.shape_of(source.inputs[0]) or (None,))[0]
            if isinstance(clouds, int) and clouds <= size:
                continue
        if (sites, size) in seen:
            continue
        seen.add((sites, size))
        emit, none = RowEmitter(marker, follower.shared), np.array([-1], np.int32)
        frames = emit.cleared(emit.sizes.state(emit("Gather", sites, 0, axis=1), emit.shape(sites)[:1]), -1)
        needed = emit("Sub", emit("ReduceMax", emit("Concat", frames, none, axis=0)), none)
        (layer, *_) = marker.outputs[0].consumers()
        while not nodes.operator_of(layer) and layer.successors():
            layer = layer.successors()[0]
        flag = emit("Where", emit("Greater", needed, np.int32(size)), needed, np.array([0], np.int32))
        add_output(model, f"{layer.name}{BATCH_SUFFIX}", flag)


def limit_rows(model: ir.Model) -> None:
    """A map holds the numbers of its sites' rows, so features and sites from different inputs must have as many."""
    if not any(nodes.our_nodes(model, sparse.SPARSE_MAP)):
        return
    trial = model.clone()
    axes.name_dynamic_axes(trial, anew=True)
    terms = {size: ("size", x.name, i) for x in trial.graph.inputs for i, size in enumerate(edit.shape_of(x) or ())}
    sizes = Sizes(trial)
    for node in edit.walk(trial):
        sizes.visit(node)
        if nodes.operator_of(node) in (sparse.SPARSE_CONV, sparse.SPARSE_POOL) and (source := map_of(node)):
            rows = [(sizes.shape(each.inputs[0]) or (None,))[0] for each in (node, source)]
            pair = [limits.term_of(size, terms) for size in rows]
            if None not in pair and rows[0] != rows[1]:
                limit = limits.Limit(("==", *pair), f"layer '{node.name}' needs a row of features for each site")
                if not limit.axes:
                    raise Error(f"{limit.origin}, but has {rows[0]} for {rows[1]}.")
                limits.record(model, [limit])
