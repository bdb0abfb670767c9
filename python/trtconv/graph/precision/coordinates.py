"""Tensors of which the absolute error counts, since they are coordinates, angles, indices or running sums."""

from collections.abc import Iterable

import onnx_ir as ir

from trtconv import state
from trtconv.graph import edit, nodes
from trtconv.graph.kinds import EXACT, FLOATS, INT32, INT64
from trtconv.graph.precision.analysis import Analysis
from trtconv.graph.precision.light_layers import MEANS, NORMS
from trtconv.graph.precision.products import PRODUCTS
from trtconv.graph.precision.ranges import PROVED, Origin

# The inputs of standard nodes that hold coordinates.
_INPUTS = {"GridSample": (1,), "Resize": (1, 2), "RoiAlign": (1,), "NonMaxSuppression": (0,), "Range": (0, 1, 2)}
_PORTS = ("offset", "positions", "points", "locations", "reference", "boxes", "scores")
# A position is still one after these.
_SHIFTS = ("Add", "Cast", "Neg", "Sub", "Sum", "Where", *EXACT)
_ON_POSITIONS = (*_SHIFTS, "Ceil", "Clip", "Floor", "Max", "Min", "Relu", "Round")
_FEW = 16  # Up to this magnitude, half precision resolves about a hundredth.
_MOST_COUNTED = 256  # BF16 holds no larger odd number.


def takes_coordinates(node: ir.Node) -> bool:
    """Whether they must have the type of its other inputs."""
    return edit.is_op(node, *_INPUTS) and node.op_type != "Resize"


def _takes_whole_part(node: ir.Node) -> bool:
    to_integers = edit.is_op(node, "Cast") and node.outputs[0].dtype in (INT32, INT64)
    return to_integers or edit.is_op(node, "Floor", "Ceil", "Mod")


def coordinate_tensors(ranges: Analysis) -> list[ir.Value | None]:
    """Offsets, grids, and the floats from which indices are made."""
    found: list[ir.Value | None] = []
    for node in ranges.order:
        if nodes.operator_of(node):
            found += [nodes.get_input(node, port) for port in _PORTS]
        elif _takes_whole_part(node):
            found += node.inputs
        elif node.domain == edit.STANDARD:
            found += [edit.input_at(node, index) for index in _INPUTS.get(node.op_type, ())]
    return found


def angles(ranges: Analysis) -> list[ir.Value]:
    """Those that may have many turns. Features are rounded already, so they count only if they are magnified."""
    read = [edit.inputs_of(node)[0] for node in ranges.order if edit.is_op(node, "Sin", "Cos", "Tan")]
    return [value for value in read if ranges[value].origin < Origin.FEATURES or ranges[value].usual > _FEW]


def is_bias(node: ir.Node, layers: set[ir.Node]) -> bool:
    """Whether it is the bias of a linear layer among these."""
    return edit.is_op(node, "Add") and any(
        edit.producer(value, "MatMul") in layers and edit.constant(edit.other_input(node, value)) is not None
        for value in edit.inputs_of(node)
    )


def chains(ranges: Analysis, tensors: Iterable[ir.Value | None]) -> set[ir.Node]:
    """The nodes from which these floats are computed, back to the last layers with learned weights."""
    found: set[ir.Node] = set()
    pending = list(tensors)
    while pending:
        value = pending.pop()
        source = value.producer() if value is not None and value.dtype in FLOATS else None
        if source and source not in found and source not in ranges.learned and not is_bias(source, ranges.learned):
            found.add(source)
            pending += source.inputs
    return found


def recurrences(model: ir.Model, ranges: Analysis) -> set[ir.Node]:
    """The light layers from a state or a loop's variable to its next value, where each turn would add its rounding."""
    inputs, outputs = (
        {value.name or "": value for value in side} for side in (model.graph.inputs, model.graph.outputs)
    )
    ends = [(inputs[first], outputs[last]) for first, last in state.pairs(inputs, outputs).items()]
    for loop in filter(lambda node: edit.is_op(node, "Loop"), ranges.order):
        body = edit.subgraphs(loop)["body"]
        ends += zip(body.inputs[2:], body.outputs[1:], strict=False)
    carried, found = {first for first, _ in ends}, set()
    for node in filter(chains(ranges, [last for _, last in ends]).__contains__, ranges.order):
        if _is_light(node, ranges) and not edit.is_op(node, *NORMS) and carried.intersection(node.inputs):
            carried.update(node.outputs)
            found.add(node)
    return found


def _is_light(node: ir.Node, ranges: Analysis) -> bool:
    return node not in ranges.compute and not is_bias(node, ranges.compute)


def position_readers(ranges: Analysis) -> set[ir.Node]:
    """Sampling that is written out takes a position's floor, and then the difference of the two for its weights."""
    positions: set[ir.Value] = set()
    pending = [value for node in ranges.order if _takes_whole_part(node) for value in edit.inputs_of(node)]
    while pending:
        value = pending.pop()
        if value.dtype in FLOATS and value not in positions and edit.constant(value) is None:
            positions.add(value)
            if (source := edit.producer(value, *_ON_POSITIONS)) and _is_light(source, ranges):
                pending += edit.inputs_of(source)
    readers = set()
    for node in ranges.order:
        read = [value in positions for value in edit.inputs_of(node)]
        if any(read) and _is_light(node, ranges):
            readers.add(node)
            is_fraction = node.op_type == "Sub" and all(read)
            if edit.is_op(node, *_ON_POSITIONS) and not is_fraction:
                positions.update(value for value in node.outputs if value.dtype in FLOATS)
    return readers


def index_arithmetic(ranges: Analysis) -> set[ir.Node]:
    """The layers that make floats of indices, sizes or counts, and those that go on with them while they are large."""
    found: set[ir.Node] = set()
    indices: set[ir.Value] = set()  # They stay indices when features are added, as a box's corner does.
    counts: set[ir.Value] = set()
    for node in ranges.order:
        read = edit.inputs_of(node)
        large = [x for x in node.outputs if x.dtype in FLOATS and ranges[x].sizes[PROVED] > _FEW]
        is_cast = edit.is_op(node, "Cast") and read[0].dtype in (INT32, INT64)
        if is_cast or edit.is_op(node, "Range"):
            indices.update(large)
            found.update([node] if large else [])
        elif _is_light(node, ranges) and indices.intersection(read):
            indices.update([] if edit.is_op(node, *NORMS, *PRODUCTS, *MEANS) else large)
            found.add(node)
        elif _is_light(node, ranges) and counts.intersection(read):
            counts.update(value for value in large if ranges[value].origin == Origin.INTEGERS)
            found.add(node)
        elif edit.is_op(node, "ReduceSum", "CumSum", *PRODUCTS) and large:
            result = ranges[large[0]]
            if result.origin == Origin.INTEGERS and result.sizes[PROVED] > _MOST_COUNTED:
                counts.update(large)
                found.add(node)
    return found
