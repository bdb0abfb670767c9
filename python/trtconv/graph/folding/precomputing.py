"""What depends on no input is computed once, before the build, and stored in the engine."""

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.graph import canonicalize, edit
from trtconv.graph.folding import constants, evaluate

# In elements: the largest new tensor, what all together may add to the engine, and all steps' results together.
_LARGEST, _MOST_ADDED, _MOST_COMPUTED = 2**25, 2**26, 2**31
_LARGEST_REPEATED = 2**22  # Of a tensor that is stored whole although it is the same all along an axis.
BROADCASTS = ("ConstantOfShape", "Expand", "Tile")
_BROADCASTING = (
    "Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mul", "Or", "Pow",
    "Sub", "Where", "Xor",
)  # fmt: skip


def precompute(model: ir.Model) -> None:
    before = {value for graph in model.graphs() for value in graph.initializers.values()}
    if not fold_within_bounds(model):
        return
    for value in [value for graph in model.graphs() for value in graph.initializers.values() if value not in before]:
        if (array := edit.constant(value)) is not None and array.size > constants.LARGEST_NEW:
            _store_once(value, array)
    canonicalize.finish(model)


def fold_within_bounds(model: ir.Model) -> bool:
    """Whether there was anything to compute. A broadcast stays unless something else is computed from it."""
    fixed = {node for node in canonicalize.constant_nodes(model) if evaluate.is_known(node)}
    wanted = {
        node for node in fixed if not edit.is_op(node, *BROADCASTS) or fixed.intersection(node.outputs[0].consumers())
    }
    room = _MOST_ADDED

    def admits(node: ir.Node, size: int, freed: int) -> bool:
        nonlocal room
        largest = min(_LARGEST, room + freed) if node in wanted or node.op_type not in BROADCASTS else 0
        fits = size <= max(largest, freed, constants.LARGEST_NEW)
        room -= (size - freed) * fits
        return fits

    if wanted:
        constants.fold_constants(model, admits, _MOST_COMPUTED)
    return bool(wanted)


def broadcasts_anyway(reader: ir.Node) -> bool:
    """Whether an input that is no constant has the result's whole shape."""
    others = [edit.shape_of(each) for each in edit.inputs_of(reader) if not each.is_initializer()]
    result = edit.shape_of(reader.outputs[0])
    return edit.is_op(reader, *_BROADCASTING) and any(edit.same_shape(each, result) for each in others)


def _store_once(value: ir.Value, array: Array) -> None:
    """Leaves out the axes along which all its bits are the same, as a batch's are."""
    core = array
    for axis in range(array.ndim):
        bits = np.moveaxis(core.view(f"u{core.itemsize}"), axis, 0)
        core = core.take([0], axis) if (bits[1:2] == bits[0]).all() and (bits == bits[0]).all() else core
    if core.size == array.size:
        return
    stored = None
    for reader, index in list(value.uses()):
        emit, broadcasts = edit.Emitter(reader), broadcasts_anyway(reader)
        if reader.graph is value.graph and (broadcasts or array.size > _LARGEST_REPEATED):
            stored = read = stored or emit.constant(core)
            if not broadcasts:
                read = emit("Expand", stored, array.shape)
                read.shape = value.shape
            reader.replace_input_with(index, read)
