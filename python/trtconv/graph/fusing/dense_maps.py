"""Lets ToDense write the bird's-eye map that its reader takes, which spares an engine two reformats."""

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.kinds import RESHAPES
from trtconv.operators.shapes import Shape, is_static
from trtconv.operators.sparse import TO_DENSE, can_flatten


def flatten_dense_maps(model: ir.Model) -> None:
    """Takes in the transpositions after it, and the reshaping that makes one axis a part of the channels."""
    for node, _ in nodes.our_nodes(model, TO_DENSE):
        value, order = node.outputs[0], tuple(range(5))
        shape = edit.shape_of(value) or ()
        if len(shape) != len(order) or not is_static(shape):
            continue
        while reader := edit.sole_consumer(value):
            before, value = edit.shape_of(value), reader.outputs[0]
            if edit.is_op(reader, "Transpose"):
                order = tuple(order[axis] for axis in reader.attributes.get_ints("perm", range(4, -1, -1)))
            elif not edit.is_op(reader, *RESHAPES):
                break
            elif edit.shape_of(value) != before:
                if found := _flattening(shape, order, edit.shape_of(value)):
                    nodes.set_attributes(node, permutation=found)
                    edit.substitute(value, node.outputs[0])
                break


def _flattening(shape: Shape, order: tuple[int, ...], wanted: Shape | None) -> tuple[int, ...] | None:
    """An axis of one cell may stand anywhere, as where a depth of 1 is squeezed."""
    orders = [order]
    for axis in (axis for axis in order if shape[axis] == 1):
        rest = [other for other in order if other != axis]
        orders.append((*rest[:2], axis, *rest[2:]))
    for each in orders:
        batch, outer, inner, *plane = (shape[axis] for axis in each)
        if can_flatten(each) and (batch, outer * inner, *plane) == wanted:
            return each
    return None
