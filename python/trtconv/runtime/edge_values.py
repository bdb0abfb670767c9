"""Where ONNX Runtime's result differs from PyTorch's for some values. A file that we exported gets PyTorch's."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.errors import Error, import_extra
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.kinds import FLOATS, INT64, REDUCTIONS
from trtconv.graph.lowering import nans
from trtconv.graph.lowering.site import Site
from trtconv.graph.rows import keys
from trtconv.operators.shapes import is_static

PURPOSE = "running an ONNX file on the CPU"
_DIGIT = 2**22  # FP64 sums 2**31 such digits exactly.


def _is_open(node: ir.Node) -> bool:
    """Whether ONNX Runtime may skip a NaN in it."""
    if not edit.is_op(node, *nans.EXACT) or edit.inputs_of(node)[0].dtype not in FLOATS:
        return False
    if node.op_type == "Clip":
        return any(edit.constant(bound) is None for bound in edit.inputs_of(node)[1:])
    return not node.op_type.startswith("Scatter") or node.attributes.get_string("reduction") in ("max", "min")


def _sums_integers(node: ir.Node) -> bool:
    """ONNX Runtime does that in FP64, which is exact for a count."""
    if not edit.is_op(node, "ReduceSum") or (x := edit.inputs_of(node)[0]).dtype != INT64:
        return False
    return edit.source_of(x, "Cast").dtype != ir.DataType.BOOL


def _sum_by_digits(node: ir.Node, emit: Site) -> None:
    rest, sums = edit.inputs_of(node)[0], []
    for scale in (_DIGIT**2, _DIGIT, 1):
        digit = emit("Div", rest, scale)
        rest = emit("Sub", rest, emit("Mul", digit, scale))
        sums.append(emit("Mul", emit("ReduceSum", digit, *node.inputs[1:], **edit.attributes_of(node)), scale))
    emit.replace(emit("Add", emit("Add", *sums[:2]), sums[2]))


def _counts_from_the_end(node: ir.Node) -> bool:
    """Up to 1.30, it does not reduce a negative axis of an empty tensor."""
    if not edit.is_op(node, *REDUCTIONS) or not edit.rank_of(node.inputs[0]) or not _may_be_empty(node.inputs[0]):
        return False
    return len(node.inputs) > 1 and min(edit.integers(node, 1, "") or [0]) < 0


def _count_from_the_start(node: ir.Node, emit: Site) -> None:
    axes = np.array(edit.integers(node, 1, ""), np.int64) % edit.rank_of(node.inputs[0])
    node.replace_input_with(1, emit.constant(axes))


def _ranks_floats(node: ir.Node) -> bool:
    """Up to 1.30, a short TopK skips a NaN."""
    return edit.is_op(node, "TopK") and edit.inputs_of(node)[0].dtype in FLOATS


def _rank_nan_first(node: ir.Node, emit: Site) -> None:
    x, k = edit.inputs_of(node)
    wide = emit("Min", emit.cast(x, ir.DataType.DOUBLE), float(np.finfo(np.float64).max))
    scores = emit("Where", keys.is_nan(emit, x), emit.constant(np.inf), wide)
    order = emit.node("TopK", [scores, k], edit.attributes_of(node), 2).outputs[1]
    values = emit("GatherElements", x, order, axis=node.attributes.get_int("axis", -1))
    edit.substitute(node.outputs[1], order)
    emit.replace(values)


def _may_be_empty(value: ir.Value | None) -> bool:
    return not is_static(shape := edit.shape_of(value)) or 0 in (shape or ())


_MENDS = {
    _counts_from_the_end: _count_from_the_start,
    _is_open: nans.make_exact,
    _sums_integers: _sum_by_digits,
    _ranks_floats: _rank_nan_first,
}


def as_in_pytorch(model: ir.Model, part: ir.GraphView) -> ir.Graph | ir.GraphView:
    """A part of the model, or a copy of it that is exact for NaN, for large integers and for no elements."""
    every = ir.traversal.RecursiveGraphIterator(part)
    if model.producer_name != "trtconv" or not any(applies(node) for node in every for applies in _MENDS):
        return part
    copy = ir.Model(part.clone(), ir_version=model.ir_version)
    copy.opset_imports.update(model.opset_imports)
    for applies, mend in _MENDS.items():
        for node in filter(applies, edit.walk(copy)):
            mend(node, Site(copy, node))
    canonicalize.make_names_unique(copy)
    return copy.graph


def needs_a_look(model: ir.Model, node: ir.Node) -> bool:
    """Whether `computed` must see its inputs before ONNX Runtime does."""
    if edit.is_op(node, "Einsum"):
        return any(map(_may_be_empty, node.inputs))
    return model.producer_name == "trtconv" and edit.is_op(node, "DFT", "GridSample", "STFT")


def computed(node: ir.Node, inputs: Sequence[Array]) -> list[Array] | None:
    """None for the inputs on which ONNX Runtime is right. On some empty factors it ends the process."""
    if node.op_type == "Einsum":
        is_empty = not all(factor.size for factor in inputs)
        return [np.asarray(np.einsum(node.attributes["equation"].as_string(), *inputs))] if is_empty else None
    if all(np.isfinite(array).all() for array in inputs):
        return None
    if node.op_type == "GridSample":
        return [
            import_extra("trtconv_torch.cpu_nodes", "torch", PURPOSE).grid_sample(*inputs, edit.attributes_of(node))
        ]
    with nodes.at_layer(node):
        raise Error(
            "it is given a NaN or an infinity, for which a Fourier transform has no defined result: each of PyTorch's "
            "libraries gives another. Clear them first, as with `nan_to_num`."
        )
