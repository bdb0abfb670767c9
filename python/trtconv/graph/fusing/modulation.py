"""Folds into a deformable node the gain, the sigmoid and the split that make its offsets and mask."""

import math
from typing import NamedTuple

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.fusing import reasons
from trtconv.operators.deformable import DEFORM_CONV

_FOLD = "offset split"


class Channels(NamedTuple):
    """A tensor that equals source[:, start:stop]."""

    source: ir.Value
    start: int
    stop: int


Traced = dict[ir.Value, Channels]


def fold_modulation(model: ir.Model) -> None:
    traced: Traced = {}
    for node in edit.walk(model, "Concat", "Slice", "Split"):
        traced |= {value: found for value in node.outputs if (found := _trace(node, value, traced))}
    for node, _ in nodes.our_nodes(model, DEFORM_CONV):
        if nodes.get_input(node, "mask") is not None:
            _fold_gain_and_sigmoid(node)
            _join_mask(node, traced)


def _fold_gain_and_sigmoid(node: ir.Node) -> None:
    if nodes.own_attributes(node)["mask_sigmoid"]:
        return
    while _fold_gain(node):
        pass
    if sigmoid := edit.producer(nodes.get_input(node, "mask"), "Sigmoid"):
        edit.set_attributes(node, mask_sigmoid=1)
        nodes.set_input(node, "mask", sigmoid.inputs[0])


def _fold_gain(node: ir.Node) -> bool:
    if product := edit.producer(nodes.get_input(node, "mask"), "Mul"):
        for factor in edit.inputs_of(product):
            gain, mask = edit.constant(factor), edit.other_input(product, factor)
            if gain is not None and gain.size == 1 and mask.shape is not None and gain.ndim <= len(mask.shape):
                edit.set_attributes(node, mask_gain=nodes.own_attributes(node)["mask_gain"] * float(gain.item()))
                nodes.set_input(node, "mask", mask)
                return True
    return False


def _join_mask(node: ir.Node, traced: Traced) -> None:
    offset, mask = (_channels(nodes.get_input(node, port), traced) for port in ("offset", "mask"))
    if offset is None or mask is None:
        reasons.decline(node, _FOLD, "the channel counts of its offsets and mask are not known")
    elif offset.source is not mask.source:
        if nodes.get_input(node, "mask") in traced:
            reasons.decline(node, _FOLD, "its offsets are not a plain part of the tensor that holds its mask")
    elif (offset.start, offset.stop, mask.stop) != (0, mask.start, _channel_count(mask.source)):
        reasons.decline(node, _FOLD, f"'{mask.source.name}' does not hold just the offsets and then the mask")
    else:
        edit.set_attributes(node, joint_mask=1)
        nodes.set_input(node, "offset", offset.source)
        nodes.set_input(node, "mask", None)


def _channel_count(value: ir.Value | None) -> int | None:
    shape = edit.shape_of(value)
    return shape[1] if shape and len(shape) > 1 and isinstance(shape[1], int) else None


def _channels(value: ir.Value | None, traced: Traced) -> Channels | None:
    count = _channel_count(value)
    return None if value is None or count is None else traced.get(value, Channels(value, 0, count))


def _trace(node: ir.Node, value: ir.Value, traced: Traced) -> Channels | None:
    """Follows a split, a slice or a concatenation of channels back to one tensor."""
    count = _channel_count(value)
    if value.shape is None or count is None or not node.inputs:
        return None
    axes = (1, 1 - len(value.shape))
    if node.op_type == "Concat":
        parts = [_channels(part, traced) for part in node.inputs]
        return _join(parts) if node.attributes.get_int("axis") in axes else None
    if (whole := _channels(node.inputs[0], traced)) is None:
        return None
    start = _split_start(node, value, axes) if node.op_type == "Split" else _slice_start(node, whole, axes)
    return None if start is None else Channels(whole.source, whole.start + start, whole.start + start + count)


def _join(parts: list[Channels | None]) -> Channels | None:
    joined = parts[0]
    for part in parts[1:]:
        if joined is None or part is None or part.source is not joined.source or part.start != joined.stop:
            return None
        joined = joined._replace(stop=part.stop)
    return joined


def _split_start(node: ir.Node, value: ir.Value, axes: tuple[int, int]) -> int | None:
    before = [_channel_count(output) for output in node.outputs[: value.index()]]
    if node.attributes.get_int("axis", 0) not in axes or None in before:
        return None
    return sum(count or 0 for count in before)


def _slice_start(node: ir.Node, whole: Channels, axes: tuple[int, int]) -> int | None:
    starts, ends, sliced, steps = (
        edit.integers(node, index, name) for index, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    if (
        starts is None
        or ends is None
        or sliced is None
        or steps is None
        or math.prod(map(abs, steps)) != 1
        or -1 in steps
    ):
        return None
    first = 0
    for axis, start, end in zip(sliced or range(len(starts)), starts, ends, strict=False):
        if axis in axes:
            first = slice(start, end).indices(whole.stop - whole.start)[0]
        elif start != 0 or end < 2**31 - 1:
            return None
    return first
