"""Padding of volumes. TensorRT pads them only in its linear layout, which costs a reformat on each side."""

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.kinds import STORAGE
from trtconv.operators.volumetric import CONV


def zero_padding(pad: ir.Node, rank: int) -> list[int] | None:
    """The amounts of a Pad that only adds zeros around the spatial axes."""
    amounts, is_plain = edit.paddings(pad, rank + 2), pad.attributes.get_string("mode", "constant") == "constant"
    value = pad.attributes.get_float("value", 0.0) if edit.input_at(pad, 2) is None else edit.constant(pad.inputs[2])
    if amounts is None or not is_plain or value is None or value != 0 or amounts.min() < 0 or amounts[:, :2].any():
        return None
    return None if edit.producer(pad.inputs[0], "DequantizeLinear") else [*map(int, amounts[:, 2:].flat)]


def edge_padding(node: ir.Node | None) -> tuple[ir.Value, list[int]] | None:
    """The volume and the amounts, if the node only repeats a volume's edges: a Pad, or a Concat of its end frames."""
    if node is None or not edit.is_op(node, "Pad", "Concat") or edit.rank_of(node.outputs[0]) != 5:
        return None
    parts = edit.inputs_of(node)
    if node.op_type == "Pad":
        amounts = edit.paddings(node, 5) if node.attributes.get_string("mode") == "edge" else None
        is_spatial = amounts is not None and amounts.min() >= 0 and not amounts[:, :2].any()
        return (parts[0], [*map(int, amounts[:, 2:].flat)]) if amounts is not None and is_spatial else None
    for index, volume in enumerate(parts if node.attributes.get_int("axis") in (2, -3) else ()):
        before = [_copies(part, volume, slice(0, 1, 1)) for part in parts[:index]]
        after = [_copies(part, volume, slice(-1, None, 1)) for part in parts[index + 1 :]]
        if all(before + after):
            return volume, [sum(before), 0, 0, sum(after), 0, 0]
    return None


def _copies(part: ir.Value, volume: ir.Value, frame: slice) -> int:
    """How often `part` holds this frame of the volume, or 0 if it is anything else. Its other axes are the volume's."""
    taken, shape = edit.producer(edit.source_of(part, "Tile", "Expand"), "Slice"), edit.shape_of(part) or ()
    cuts = edit.slices(taken) if taken and taken.inputs[0] is volume and len(shape) == 5 else None
    is_frame = cuts is not None and {axis: cut for axis, cut in cuts.items() if cut != edit.WHOLE} == {2: frame}
    return shape[2] if is_frame and isinstance(shape[2], int) else 0


def _padded_volume(value: ir.Value) -> tuple[ir.Node, list[int]] | None:
    """The zero Pad that makes this volume for one node alone, and its amounts."""
    pad = edit.producer(value, "Pad")
    if pad is None or edit.sole_consumer(value) is None or edit.rank_of(pad.inputs[0]) != 5:
        return None
    amounts = zero_padding(pad, 3)
    return (pad, amounts) if amounts else None


def add_before_padding(model: ir.Model) -> None:
    """Pads a sum instead of both its terms, so that one term can be the other's residual."""
    for node in edit.walk(model, "Add"):
        first, second = map(_padded_volume, edit.inputs_of(node))
        if first is None or second is None or first[1] != second[1]:
            continue
        pad, terms = first[0], [edit.inputs_of(term)[0] for term, _ in (first, second)]
        if edit.same_shape(*map(edit.shape_of, terms)):
            emit = edit.Emitter(node)
            total = emit.node("Add", terms, {})
            padded = emit.node("Pad", [*total.outputs, *pad.inputs[1:]], edit.attributes_of(pad))
            total.name, padded.name = node.name, pad.name
            edit.substitute(node.outputs[0], padded.outputs[0])


def adopt_padded_sums(model: ir.Model, in_fp32: set[ir.Node]) -> None:
    """In a model with our 3D nodes, Pad(x) + y becomes a depthwise convolution by 1, with y as its residual."""
    if not any(edit.rank_of(node.outputs[0]) == 5 for node, _ in nodes.our_nodes(model)):
        return
    for node in edit.walk(model, "Add"):
        for term in edit.inputs_of(node):
            found, residual, shape = _padded_volume(term), edit.other_input(node, term), edit.shape_of(term)
            if not found or not shape or not edit.same_shape(shape, edit.shape_of(residual)):
                continue
            is_float = term.dtype in STORAGE.values() and not edit.producer(residual, "DequantizeLinear")
            if not is_float or not isinstance(shape[1], int):
                continue
            ones = edit.Emitter(node).constant(np.ones((shape[1], 1, 1, 1, 1)), term.dtype)
            inputs = {"input": found[0].inputs[0], "weight": ones, "residual": residual}
            conv = nodes.replace_node(node, CONV, **inputs, pads=found[1], group=shape[1])
            if node in in_fp32:
                in_fp32.add(conv)
            break
