"""Two other spellings of a sum into rows get the form that an engine computes with ScatterRows."""

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit, inference, nodes
from trtconv.graph.kinds import FLOATS, INT32, INT64, RESHAPES, SELECTIONS
from trtconv.operators.shapes import Shape, is_static
from trtconv.operators.sparse import SCATTER_ROWS


def respell_row_sums(model: ir.Model) -> None:
    scatters = [node for node in edit.walk(model, *_REWRITES) if node.graph is model.graph]
    if [node for node in scatters if node.outputs[0].dtype in FLOATS and _REWRITES[node.op_type](node)]:
        canonicalize.finish(model)
        inference.infer(model)


def is_zeros(value: ir.Value) -> bool:
    value = edit.source_of(value, *SELECTIONS, "Cast")
    if filled := edit.producer(value, "ConstantOfShape"):
        return "value" not in filled.attributes or not filled.attributes["value"].as_tensor().numpy().any()
    return (array := edit.constant(value)) is not None and not array.any()


def _unrepeated(emit: edit.Emitter, index: ir.Value) -> ir.Value:
    """What broadcasts to `index`."""
    while node := edit.producer(index, "Cast", "Expand", "Identity", "Tile"):
        source = edit.inputs_of(node)[0]
        sizes, repeats = edit.shape_of(source), edit.integers(node, 1, "") if node.op_type == "Tile" else []
        if sizes is None or repeats is None or source.dtype not in (INT32, INT64):
            break
        if any(1 not in pair for pair in zip(sizes, repeats, strict=False)):
            break
        index = source
    if (array := edit.constant(index)) is None or not array.size:
        return index
    for axis in range(array.ndim):
        array = first if (array == (first := array.take([0], axis))).all() else array
    return emit.constant(array)


def _scatter_whole_rows(node: ir.Node) -> bool:
    """`scatter_add` repeats its index for each channel. With those axes last, it is a ScatterND with an index a row."""
    (base, index, updates), emit = edit.inputs_of(node), edit.Emitter(node)
    shape, given, reduction = edit.shape_of(base), edit.shape_of(updates), node.attributes.get_string("reduction")
    if reduction not in ("add", "max", "min") or not shape or not given or len(given) != len(shape):
        return False
    rank, index = len(shape), _unrepeated(emit, index)
    axis, added = node.attributes.get_int("axis", 0) % rank, rank - edit.rank_of(index)
    own = (1,) * added + (edit.shape_of(index) or ())
    channels = [i for i in range(rank) if i != axis and own[i] == 1 and is_static([shape[i]]) and given[i] == shape[i]]
    if index.shape is None or all(shape[i] == 1 for i in channels):
        return False
    places = [i for i in range(rank) if i not in channels]
    index = emit("Unsqueeze", index, list(range(added))) if added else index
    index, sizes = emit("Squeeze", emit.cast(index, INT64), channels), emit("Gather", emit("Shape", updates), places)
    columns = [index if i == axis else _positions(emit, sizes, at, len(places)) for at, i in enumerate(places)]
    indices = emit("Concat", *(emit("Unsqueeze", emit("Expand", each, sizes), [-1]) for each in columns), axis=-1)
    base, updates = (emit("Transpose", each, perm=places + channels) for each in (base, updates))
    scatter = emit.node("ScatterND", [base, indices, updates], {"reduction": reduction})
    scatter.name = node.name
    scatter.metadata_props.update(node.metadata_props)
    edit.substitute(node.outputs[0], emit("Transpose", scatter.outputs[0], perm=np.argsort(places + channels).tolist()))
    return True


def _positions(emit: edit.Emitter, sizes: ir.Value, axis: int, rank: int) -> ir.Value:
    """0, 1, 2 and so on along one axis of a tensor of these sizes."""
    counter = emit("Range", 0, emit("Gather", sizes, axis), 1)
    return emit("Unsqueeze", counter, list(range(1, rank - axis))) if axis < rank - 1 else counter


def _slice_of(value: ir.Value, *spellings: slice) -> ir.Value | None:
    """What these rows are taken from."""
    node = edit.producer(value, "Slice")
    return node.inputs[0] if node and edit.slices(node) in [{0: part} for part in spellings] else None


def _differenced(value: ir.Value) -> ir.Value | None:
    """The y of `cat((y[:1], y[1:] - y[:-1]))`."""
    join = edit.producer(value, "Concat")
    if join is None or len(join.inputs) != 2 or join.attributes.get_int("axis") not in (0, -2):
        return None
    first, rest = edit.inputs_of(join)
    if (step := edit.producer(rest, "Sub")) is None:
        return None
    parts = zip((first, *edit.inputs_of(step)), ((0, 1), (1, None), (0, -1)), strict=True)
    sources = {_slice_of(part, slice(*ends, 1)) for part, ends in parts}
    return sources.pop() if len(sources) == 1 else None


def _runs_of_rows(emit: edit.Emitter, ends: ir.Value, rows: Shape) -> ir.Value | None:
    """For each row, how many of the `ends` come before it. None unless they are known to ascend."""
    if (array := edit.constant(ends)) is not None:
        is_ascending = (np.diff(array.ravel(), prepend=-1) > 0).all() and is_static(rows)
        return emit.constant(np.searchsorted(array.ravel(), np.arange(rows[0])), INT32) if is_ascending else None
    listing = edit.producer(edit.source_of(ends, *RESHAPES, "Transpose"), "NonZero")
    mask = listing.inputs[0] if listing else None
    if mask is None or mask.dtype != ir.DataType.BOOL or not edit.same_shape(edit.shape_of(mask), rows):
        return None
    marks = emit.cast(mask, INT32)
    return emit("Sub", emit("CumSum", marks, 0), marks)


def _undo_cumsum_trick(node: ir.Node) -> bool:
    """Lift-Splat-Shoot sums runs of rows as differences of a running sum, and writes each to its cell of a zero grid.

    Here each row goes straight to its run's cell. Of several runs that are written to one cell, one counts.
    """
    (base, places, updates), emit = edit.inputs_of(node), edit.Emitter(node)
    grid, sums = edit.shape_of(base) or (), _differenced(edit.source_of(updates, "Expand"))
    picking = edit.producer(sums, "Gather", "GatherND")
    running = edit.producer(picking.inputs[0], "CumSum") if picking else None
    if not (picking and running and is_static(grid) and is_zeros(base)) or edit.integers(running, 1, "") != [0]:
        return False
    rows, ends = edit.inputs_of(running)[0], edit.inputs_of(picking)[1]
    shape, options = edit.shape_of(rows) or (), edit.attributes_of(picking) | edit.attributes_of(running)
    is_plain = not any(options.values()) and node.attributes.get_string("reduction", "none") == "none"
    has_rows = shape[1:] == grid[-1:] and all(edit.rank_of(each) == 2 for each in (sums, updates, places))
    has_rows &= edit.same_shape(*((edit.shape_of(each) or ())[:1] for each in (sums, places)))
    if not (is_plain and has_rows) or (runs := _runs_of_rows(emit, ends, shape[:1])) is None:
        return False
    count = int(np.prod(grid[:-1]))
    cells = emit("GatherND", emit("Reshape", emit("Range", 0, count, 1), grid[:-1]), places)
    numbers = emit("Range", 0, emit("Gather", emit("Shape", cells), 0), 1)
    owners = emit("ScatterND", emit("Expand", -1, [count]), emit("Unsqueeze", cells, [1]), numbers)
    kept = emit("Where", emit("Equal", emit("Gather", owners, cells), numbers), cells, -1)
    index = emit("Gather", emit.cast(emit("Concat", kept, [-1], axis=0), INT32), runs)
    table = emit("Reshape", base, [count, grid[-1]])
    layer = nodes.emit_node(emit, SCATTER_ROWS, base=table, features=rows, index=index)
    layer.name, layer.outputs[0].type = node.name, base.type
    edit.substitute(node.outputs[0], emit("Reshape", layer.outputs[0], grid))
    return True


_REWRITES = {"ScatterElements": _scatter_whole_rows, "ScatterND": _undo_cumsum_trick}
