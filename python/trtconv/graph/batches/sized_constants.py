"""What follows from the inputs' sizes alone is a constant too: at one size, or if only the batch varies."""

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from trtconv import limits
from trtconv.arrays import Array
from trtconv.graph import canonicalize, edit
from trtconv.graph.batches import following
from trtconv.graph.batches.facts import Rows, UnprovedError
from trtconv.graph.folding import constants, evaluate, precomputing
from trtconv.graph.kinds import FLOATS, MOVES
from trtconv.operators.shapes import Shape, is_named, is_open, is_static
from trtconv.signature import Profile

_ORIGIN = "the one size that it was converted for"


class FixedAxes:
    """Between its two passes, a dynamic axis that the profiles give one size has that size."""

    def __init__(self, profiles: Mapping[str, Profile]) -> None:
        self._profiles = profiles
        self._stated: dict[str, ir.Shape | None] = {}

    def fix(self, model: ir.Model) -> None:
        """Only if there is something to gain. The sizes become shape limits."""
        inputs = {name: x for x in model.graph.inputs if (name := x.name or "") in self._profiles}
        shapes = {name: edit.shape_of(value) or () for name, value in inputs.items()}
        fixed = {
            (name, axis): low
            for name, shape in shapes.items()
            for axis, (size, low, _, high) in enumerate(zip(shape, *self._profiles[name], strict=False))
            if is_open(size) and low == high
        }
        if not fixed or not _computed_from_sizes(model):
            return
        for name in dict(fixed.keys()):
            self._stated[name] = inputs[name].shape
            edit.set_shape(inputs[name], [fixed.get((name, axis), size) for axis, size in enumerate(shapes[name])])
        limits.record(model, [limits.Limit(("==", ("size", *place), size), _ORIGIN) for place, size in fixed.items()])
        constants.fold_constants(model)

    def release(self, model: ir.Model) -> None:
        """The inputs keep their dynamic axes, since hosts refuse a profile for a fixed input."""
        for value in model.graph.inputs:
            value.shape = self._stated.get(value.name or "", value.shape)


def precompute_for_any_batch(model: ir.Model) -> None:
    """A tensor that is proved to have each sample's own values, but reads none of its data, is computed for one."""
    shapes = [edit.shape_of(value) or (None,) for value in model.graph.inputs]
    batches = {shape[0] for shape in shapes}
    if len(batches) != 1 or not is_named(batches.pop()) or not all(is_static(shape[1:]) for shape in shapes):
        return
    canonicalize.make_names_unique(model)
    wanted = {value.name or "": value for value in _computed_from_sizes(model)}
    found = _for_one_sample(model.clone(), wanted) if wanted else {}
    for name, (array, axis) in found.items():
        _repeat(wanted[name], array, axis, model.graph.inputs[0])
    if found:
        constants.fold_constants(model)


def _computed_from_sizes(model: ir.Model) -> list[ir.Value]:
    """Those that a layer reads. Lists of sizes are left out, and so is a mere broadcast."""
    found: dict[ir.Value, bool] = {}  # Whether more than moving data went into it.
    for node in model.graph:
        inputs = [value for value in edit.inputs_of(node) if not value.is_initializer()]
        if edit.is_op(node, "Shape", "Size"):
            found[node.outputs[0]] = False
        elif inputs and evaluate.is_known(node) and all(value in found for value in inputs):
            computes = node.op_type not in (*MOVES, *precomputing.BROADCASTS) and _is_data(node.outputs[0])
            found |= dict.fromkeys(node.outputs, computes or any(found[value] for value in inputs))
    return [
        value
        for value, is_computed in found.items()
        if is_computed and _is_data(value) and any(reader.outputs[0] not in found for reader in value.consumers())
    ]


def _is_data(value: ir.Value) -> bool:
    shape = edit.shape_of(value) or ()
    return value.dtype in (*FLOATS, ir.DataType.BOOL) and (len(shape) > 1 or not is_static(shape))


def _for_one_sample(copy: ir.Model, wanted: Mapping[str, ir.Value]) -> dict[str, tuple[Array, int]]:
    """By name, each one's values and the axis of its batch."""
    facts = following.start(copy)
    with contextlib.suppress(UnprovedError):  # What was proved before that layer holds.
        following.follow(copy.graph, facts)
    axes = {x: rows.axis for x, rows in facts.rows.items() if x.name in wanted and x.shape and rows == Rows(rows.axis)}
    shapes: dict[str, tuple[Shape, int]] = {x.name or "": (facts.shape(x), axis) for x, axis in axes.items()}
    copy.graph.outputs[:] = list(axes)
    for value in copy.graph.inputs:
        edit.set_shape(value, (1, *(edit.shape_of(value) or ())[1:]))
    constants.fold_constants(copy)
    precomputing.fold_within_bounds(copy)
    found = {}
    for value, (name, (shape, axis)) in zip(copy.graph.outputs, shapes.items(), strict=True):
        array = edit.constant(edit.source_of(value, "Identity"))
        if array is not None and array.shape == (*shape[:axis], 1, *shape[axis + 1 :]):
            found[name] = array, axis
    return found


def _repeat(value: ir.Value, array: Array, axis: int, batched: ir.Value) -> None:
    """Lets the readers of `value` read `array`, repeated along `axis`."""
    source = value.producer()
    assert source is not None
    emit = edit.Emitter(source)
    stored, batch = emit.constant(array), emit("Gather", emit("Shape", batched), [0])
    whole = emit("Expand", stored, emit("Concat", *(batch if i == axis else [1] for i in range(array.ndim)), axis=0))
    whole.shape = value.shape
    for reader, index in list(value.uses()):
        reader.replace_input_with(index, stored)
        if not precomputing.broadcasts_anyway(reader):
            reader.replace_input_with(index, whole)
