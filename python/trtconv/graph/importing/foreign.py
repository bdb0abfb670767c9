"""Takes over the nodes of other tools."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.folding import axes
from trtconv.graph.folding.sizes import Sizes
from trtconv.graph.fusing import masking
from trtconv.graph.importing import attention, autoware, foreign_deform, geometry, intervals, samplers, suppression
from trtconv.graph.importing.larger_offsets import crop_offsets
from trtconv.graph.standard import standard_attention

_REWRITTEN = "trtconv.rewritten"


class MismatchError(Exception):
    """Says where a layer in standard nodes is not the one that it looked like."""


class Rewrite(NamedTuple):
    run: Callable[[ir.Node], ir.Value]  # Replaces the node, and gives the new output.
    opset: int = 1  # What the standard nodes that it writes need.
    larger_offsets: bool = False
    outputs: int = 1


# Those with a form of their own. The rest are rows of `spellings`.
_REWRITES = {
    "DeformConv": Rewrite(foreign_deform.from_standard),
    "DeformableConv2D": Rewrite(foreign_deform.from_openvino),
    "TRTDCNv3": Rewrite(foreign_deform.from_dcnv3),
    "DCNv4_Plugin": Rewrite(foreign_deform.from_dcnv4),
    "MMCVMaskedConv2d": Rewrite(masking.from_mmcv),
    **dict.fromkeys(
        ("BEVPoolV2TRT", "BEVPoolV2TRT2", "bev_pool_v2"), Rewrite(intervals.from_bev_pool_v2, intervals.OPSET)
    ),
    **dict.fromkeys(("InversePlugin", "InverseTRT"), Rewrite(geometry.from_inverse, geometry.OPSET)),
    **dict.fromkeys(("RotatePlugin", "RotateTRT", "RotateTRT2"), Rewrite(geometry.from_rotate, geometry.OPSET)),
    "NMSRotated": Rewrite(suppression.from_rotated, suppression.OPSET),
    **dict.fromkeys(("QKVTRT", "QKVTRT2"), Rewrite(geometry.from_qkv, geometry.OPSET)),
    "SelectAndPadPlugin": Rewrite(geometry.from_select_and_pad, geometry.OPSET),
}
# Others might use these names too, so they go by their domain.
_OF_AUTOWARE = {
    **{
        name: Rewrite(autoware.from_pairs, autoware.OPSET, outputs=count) for name, (_, count) in autoware.PAIRS.items()
    },
    **{reader: Rewrite(autoware.from_product, autoware.OPSET) for reader, _ in autoware.PAIRS.values()},
    "Argsort": Rewrite(autoware.from_argsort, autoware.OPSET),
    "CustomUnique": Rewrite(autoware.from_unique, autoware.OPSET, outputs=4),
    "QuickCumsumCuda": Rewrite(intervals.from_bev_pool, intervals.OPSET),
    "SegmentCSR": Rewrite(intervals.from_segment_csr, intervals.OPSET),
}


def _rewrite_for(model: ir.Model, node: ir.Node) -> Rewrite | None:
    if spelling := foreign_deform.spelling_of(node):
        return Rewrite(partial(foreign_deform.from_spelling, spelling=spelling), larger_offsets=spelling.larger_offsets)
    if attending := attention.spelling_of(node):
        return Rewrite(partial(attention.from_spelling, spelling=attending), standard_attention.OPSET)
    if node.op_type in suppression.BATCHED:
        return Rewrite(suppression.from_batched, suppression.OPSET, outputs=suppression.output_count(node))
    if samplers.is_sampler(node):
        opset = model.opset_imports.get(edit.STANDARD, 1)
        return Rewrite(partial(samplers.to_grid_sample, opset=opset), samplers.needed_opset(node))
    return (_OF_AUTOWARE if node.domain == "autoware" else {}).get(node.op_type) or _REWRITES.get(node.op_type)


def rewritten(model: ir.Model) -> Counter[tuple[str, str]]:
    """How many of which nodes have become what, since the model was loaded."""
    counts: Counter[tuple[str, str]] = model.meta.setdefault(_REWRITTEN, Counter())
    return counts


def adopt_foreign_nodes(model: ir.Model) -> None:
    while needs := [rewrite.opset for node in edit.walk(model) if (rewrite := _rewrite_for(model, node))]:
        model.opset_imports.setdefault(edit.STANDARD, max(needs))
        canonicalize.raise_opset(model, max(needs))
        with axes.distrusted(model, same_names_are_equal=True):
            needed = _sweep(model)
        canonicalize.raise_opset(model, needed)


def _sweep(model: ir.Model) -> int:
    """Rewrites in order, so that each node knows its inputs' shapes. Stops at one that needs a later opset."""
    sizes, visited = Sizes(model), set[ir.Node]()
    opset = model.opset_imports[edit.STANDARD]

    def visit(node: ir.Node | None) -> None:
        if node is not None and node not in visited:
            visited.add(node)
            for value in edit.inputs_of(node):
                visit(value.producer())
            sizes.visit(node)

    for node in edit.walk(model):
        if (rewrite := _rewrite_for(model, node)) is None:
            visit(node)
            continue
        if rewrite.opset > opset:
            return rewrite.opset
        for value in edit.inputs_of(node):
            visit(value.producer())
        with nodes.at_layer(node):
            if len(node.outputs) != rewrite.outputs:
                raise Error(f"it has {len(node.outputs)} outputs instead of {rewrite.outputs}.")
            new = rewrite.run(node).producer()
            assert new is not None
        if rewrite.larger_offsets:
            crop_offsets(new, sizes)
        visit(new)
        kind = next((each.op_type for each in (new, *new.predecessors()) if each.name == node.name), "standard nodes")
        rewritten(model)[node.op_type, kind] += 1
    return opset
