"""Where each kind of node puts the rows that it gets. A node without a rule is taken to mix them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.batches.facts import BATCH, Content, Facts, Rows, equal, expect, has_batch, quotient
from trtconv.graph.kinds import ELEMENTWISE, INT32, INT64, RESHAPES
from trtconv.graph.rows.axes import row_axis
from trtconv.operators import arithmetic, attention, cameras, deformable, masked, points, volumetric
from trtconv.operators.groups import GROUP
from trtconv.operators.shapes import Dim
from trtconv.operators.spec import DOMAIN, Role

Rule = Callable[[ir.Node, Facts], Rows]

# Our operators whose tensors have the batch first. The others work on the rows of sparse tensors.
_DENSE = (
    attention.DEFORM_ATTENTION, deformable.DEFORM_CONV, deformable.DEFORM_CONV_PACK, deformable.DEFORM_SAMPLE,
    masked.ACTIVE_PIXELS, masked.MASKED_CONV, points.FLEX_CONV, points.FLEX_POOL, points.KNN, volumetric.COL2VOL,
    volumetric.CONV, volumetric.CONV_TRANSPOSE, volumetric.GROUP_NORM, volumetric.GROUP_STATISTICS, volumetric.VOL2COL,
    volumetric.FUSED_CONV, volumetric.FUSED_NORM,
    arithmetic.CHANNEL_ARITHMETIC, arithmetic.LAYER_NORM, arithmetic.MAP_TOKENS, cameras.CAMERA_ATTENTION,
)  # fmt: skip
_DENSE_TYPES = tuple(operator.node_type for operator in _DENSE)
_PARAMETERS = (
    "weight",
    "offset_weight",
    "offset_bias",
    "scale",
    "bias",
    "norm_scale",
    "norm_bias",
    "gamma",
    "beta",
    "spatial_shapes",
    "level_start_index",
)
# The inputs of a standard node that may have the batch size in them.
_SHAPE_INPUTS = {"ConstantOfShape": (0,), "Range": (1,), "Resize": (3,), "Slice": (1, 2)} | dict.fromkeys(
    ("AffineGrid", "Expand", "Reshape", "Split", "Tile"), (1,)
)
_KEEP_NUMBERS = (*RESHAPES, "Cast", "Expand", "Slice", "Tile", "Transpose")


def rows_of(node: ir.Node, facts: Facts) -> list[Rows]:
    """Of each output of a node that reads rows, or the batch size."""
    for index, value in enumerate(node.inputs):
        expect(not facts.counts(value) or index in _SHAPE_INPUTS.get(node.op_type, ()), "uses the size of the batch")
    if node.domain == DOMAIN:
        return [_plugin(node, facts)] * len(node.outputs)
    expect(node.domain == edit.STANDARD, "is not known to keep the rows of a batch apart")
    given = [facts.rows[value] for value in node.inputs if value in facts.rows]
    expect(all(rows.content != Content.PIXEL_LIST for rows in given))
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return _recurrent(node, facts)
    if node.op_type == "Split":
        return _split(node, facts)
    rows = _RULES.get(node.op_type, _rowwise)(node, facts)
    if node.op_type not in ("Range", "Gather", "GatherND", "ScatterND"):
        rows = _with_content(rows, node, given)
    if node.op_type in ("BatchNormalization", "MaxPool"):  # Statistics of the batch, or indices into all of it.
        expect(not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]))
    return [rows] * len(node.outputs)


def _with_content(rows: Rows, node: ir.Node, given: Sequence[Rows]) -> Rows:
    if all(each.content == Content.OWN for each in given):
        return rows._replace(content=Content.OWN)
    first, *others = given
    if first.content == Content.ROW_NUMBERS and node.outputs[0].dtype in (INT32, INT64):
        if node.op_type in _KEEP_NUMBERS:
            return rows._replace(content=first.content, span=first.span, spare=first.spare)
        constants = [array for value in node.inputs if (array := edit.constant(value)) is not None]
        if (
            node.op_type in ("Add", "Mul") and constants and constants[0].size
        ):  # They become indices into a flat tensor.
            least, most = int(constants[0].min()), int(constants[0].max())
            if node.op_type == "Mul" and least == most > 0:
                return rows._replace(span=first.span * most, spare=(first.spare + 1) * most - 1)
            if node.op_type == "Add" and 0 <= least <= most <= first.spare:
                return rows._replace(spare=first.spare - most)
        is_last_axis = node.attributes.get_int("axis") in (-1, edit.rank_of(node.outputs[0]) - 1)
        is_column = (edit.shape_of(node.inputs[0]) or ())[-1:] == (1,) and all(x.content == Content.OWN for x in others)
        if node.op_type == "Concat" and is_last_axis and is_column:
            return rows._replace(content=Content.ROW_INDICES, span=first.span)
    return rows._replace(content=Content.PLACED)


def _alike(facts: Facts, values: Sequence[ir.Value | None], same_axis: bool = True) -> Rows:
    """The rows that all these tensors must have, in one order."""
    expect(values and all(value in facts.rows for value in values))
    first, *others = (facts.rows[value] for value in values if value is not None)
    expect(all(equal(rows.outer, first.outer) and equal(rows.inner, first.inner) for rows in others))
    expect(not same_axis or all(rows.axis == first.axis for rows in others))
    return first


def _only_first(node: ir.Node, facts: Facts) -> Rows:
    expect(facts.rows.keys().isdisjoint(node.inputs[1:]))
    return _alike(facts, node.inputs[:1])


def _axis(node: ir.Node, facts: Facts, default: int = 0) -> int:
    return node.attributes.get_int("axis", default) % len(facts.shape(node.inputs[0]))


def _expect_broadcast(facts: Facts, values: Sequence[ir.Value | None], from_the_end: int) -> None:
    """A shared tensor that is longer than 1 along the rows would give each place in the batch its own values."""
    for value in values:
        if value is not None and value not in facts.rows and len(shape := facts.shape(value)) >= from_the_end:
            expect(shape[-from_the_end] == 1)


def _rowwise(node: ir.Node, facts: Facts) -> Rows:
    """The nodes that keep the rows of a sparse tensor apart do the same for those of a batch."""
    given = {index: facts.rows[value].axis for index, value in enumerate(node.inputs) if value in facts.rows}
    axis, rank = row_axis(node, given, facts.derived) if given else None, len(facts.shape(node.outputs[0]))
    expect(axis is not None and 0 <= axis < rank and (node.op_type != "CastLike" or list(given) != [1]))
    assert axis is not None
    if node.op_type in ELEMENTWISE or (node.op_type == "MatMul" and axis < rank - 2):
        _expect_broadcast(facts, node.inputs, rank - axis)
    elif node.op_type == "Gemm":
        _expect_broadcast(facts, node.inputs[2:], 2)
    elif node.op_type == "Einsum":
        terms, result = node.attributes["equation"].as_string().replace(" ", "").split("->")
        for term, value in zip(terms.split(","), node.inputs, strict=True):
            if result[axis] in term:
                _expect_broadcast(facts, [value], len(term) - term.index(result[axis]))
    return _alike(facts, [node.inputs[index] for index in given], same_axis=False)._replace(axis=axis)


def _batch_first(node: ir.Node, facts: Facts, count: int = 1) -> Rows:
    """Its first `count` inputs, and its outputs, have the batch as their first axis."""
    rows = _alike(facts, node.inputs[:count])
    expect(rows.axis == 0 and facts.rows.keys().isdisjoint(node.inputs[count:]))
    return rows


def _plugin(node: ir.Node, facts: Facts) -> Rows:
    operator = nodes.operator_of(node)
    kind = node.attributes.get_string("operator") if operator is GROUP else node.op_type
    expect(kind in _DENSE_TYPES, "works on the points or voxels of all requests together")
    given = [value for value in edit.inputs_of(node) if value in facts.rows]
    if operator and operator is not GROUP:
        present = nodes.plugin_inputs(node) if "arithmetic" in node.attributes else None
        ports = present or dict(zip(operator.present(node.inputs), edit.inputs_of(node), strict=True))
        expect(all(ports.get(name) not in facts.rows for name in _PARAMETERS))
        features = [port.name for port in operator.inputs if port.role in (Role.FEATURES, Role.POSITIONS)]
        given += [ports[name] for name in features if name in ports]
    else:  # Several layers, whose tensors have no names here.
        given = [value for value in edit.inputs_of(node) if not value.is_initializer()]
        expect(all(len(facts.shape(value)) > 1 or _is_list(facts, value) for value in given))
    rows = _alike(facts, given)
    expect(
        rows.axis == 0 and all(facts.rows[value].content == Content.OWN or _is_list(facts, value) for value in given)
    )
    expect(kind == masked.MASKED_CONV.node_type or not any(_is_list(facts, value) for value in given))
    return rows._replace(content=Content.PIXEL_LIST if kind == masked.ACTIVE_PIXELS.node_type else Content.OWN)


def _is_list(facts: Facts, value: ir.Value) -> bool:
    return value in facts.rows and facts.rows[value].content == Content.PIXEL_LIST


def _reshape(node: ir.Node, facts: Facts) -> Rows:
    """Row-major order keeps the number of elements before each row, and in it."""
    rows, shape = _only_first(node, facts), facts.shape(node.inputs[0])
    target: list[Dim]
    if node.op_type == "Flatten":
        cut = node.attributes.get_int("axis", 1)
        target = [math.prod(shape[:cut]), math.prod(shape[cut:])]
    else:
        copies = not node.attributes.get_int("allowzero", 0)
        target = [shape[i] if copies and size == 0 else size for i, size in enumerate(facts.listed(node.inputs[1]))]
    target = [math.prod(shape) / -math.prod(target) if size == -1 else size for size in target]
    axis = _place_of_batch(target)
    outer = quotient(math.prod(shape[: rows.axis]) * rows.outer, math.prod(target[:axis]))
    return Rows(axis, outer, quotient(target[axis], outer * BATCH))


def _place_of_batch(sizes: Sequence[Dim]) -> int:
    places = [axis for axis, size in enumerate(sizes) if has_batch(size)]
    expect(len(places) == 1)
    return places[0]


def _spread(node: ir.Node, facts: Facts) -> Rows:
    """Expand, Tile or ConstantOfShape. What is repeated for each row belongs to it."""
    shape = () if node.op_type == "ConstantOfShape" else facts.shape(node.inputs[0])
    sizes, rows = facts.listed(node.inputs[-1]), facts.rows.get(edit.inputs_of(node)[0])
    added = max(len(sizes) - len(shape), 0)
    shape, sizes = (1,) * added + shape, [1] * (len(shape) - len(sizes)) + sizes
    axis = rows.axis + added if rows else _place_of_batch(sizes)
    expect(not any(map(has_batch, (*sizes[:axis], *sizes[axis + 1 :]))))
    if rows is None:
        expect(node.op_type == "Tile" or shape[axis] == 1)
        return Rows(axis, 1, quotient(sizes[axis], BATCH) * shape[axis])
    if node.op_type == "Tile":
        return rows._replace(outer=rows.outer * quotient(sizes[axis], 1))
    expect(sizes[axis] == 1 or equal(sizes[axis], rows.size))
    return rows._replace(axis=axis)


def _range(node: ir.Node, facts: Facts) -> Rows:
    (start,), (limit,), (step,) = map(facts.listed, node.inputs)
    expect((start, step) == (0, 1), "uses the size of the batch")
    return Rows(0, 1, inner := quotient(limit, BATCH), Content.ROW_NUMBERS, inner)


def _concat(node: ir.Node, facts: Facts) -> Rows:
    """Along the rows, it stacks whole batches, as a model does with two views of a scene."""
    first, *others = (_alike(facts, [value]) for value in node.inputs)
    if first.axis != _axis(node, facts):
        return _alike(facts, node.inputs)
    expect(all(rows.axis == first.axis and equal(rows.inner, first.inner) for rows in others))
    return first._replace(outer=sum(rows.outer for rows in (first, *others)))


def _split(node: ir.Node, facts: Facts) -> list[Rows]:
    rows, count = _only_first(node, facts), len(node.outputs)
    rows = _with_content(rows, node, [rows])
    if rows.axis != _axis(node, facts):
        expect(not facts.counts(edit.input_at(node, 1)))
        return [rows] * count
    lengths = node.attributes.get_ints("split") or facts.listed(edit.input_at(node, 1)) or [rows.size / count] * count
    return [rows._replace(outer=quotient(length, BATCH * rows.inner)) for length in lengths]


def _slice(node: ir.Node, facts: Facts) -> Rows:
    """Along the rows, it may take whole batches from a stack of them."""
    rows, rank = _only_first(node, facts), len(facts.shape(node.inputs[0]))
    starts, ends, axes, steps = (
        list(node.attributes.get_ints(name, ())) or facts.listed(edit.input_at(node, index))
        for index, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    for start, end, axis, step in zip(starts, ends, axes or range(rank), steps or [1] * rank, strict=False):
        expect(isinstance(axis, int) and not has_batch(step))
        if axis % rank != rows.axis:
            expect(not has_batch(start) and not has_batch(end), "uses the size of the batch")
            continue
        is_open = isinstance(end, int) and end >= 2**31 - 1
        first, last = (quotient(bound, BATCH * rows.inner) for bound in (start, rows.size if is_open else end))
        expect(step == 1 and all(gap.is_nonnegative for gap in (first, last - first - 1, rows.outer - last)))
        rows = rows._replace(outer=last - first)
    return rows


def _pad(node: ir.Node, facts: Facts) -> Rows:
    rows, rank = _only_first(node, facts), len(facts.shape(node.inputs[0]))
    pads = list(node.attributes.get_ints("pads", ())) or facts.listed(node.inputs[1])
    axes = facts.listed(edit.input_at(node, 3)) or range(rank)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        expect(isinstance(axis, int) and (axis % rank != rows.axis or before == after == 0))
    return rows


def _resize(node: ir.Node, facts: Facts) -> Rows:
    rows, rank, given = _only_first(node, facts), len(facts.shape(node.inputs[0])), edit.attributes_of(node)
    expect(given.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    expect(not given.get("coordinate_transformation_mode", "").startswith("tf_"))
    axes, sizes = [axis % rank for axis in given.get("axes", range(rank))], facts.listed(edit.input_at(node, 3))
    for axis, size in zip(axes, sizes, strict=False):
        expect(equal(size, rows.size) if axis == rows.axis else not has_batch(size))
    if not sizes and rows.axis in axes:
        scales = given.get("scales", edit.constant(edit.input_at(node, min(len(node.inputs) - 1, 2))))
        expect(scales is not None and scales[axes.index(rows.axis)] == 1)
    return rows


def _affine_grid(node: ir.Node, facts: Facts) -> Rows:
    rows, (first, *others) = _batch_first(node, facts), facts.listed(node.inputs[1])
    expect(equal(first, rows.size) and not any(map(has_batch, others)))
    return rows


def _picks_own_rows(node: ir.Node, facts: Facts) -> bool:
    """As in x[arange(batch), ...]."""
    data, indices = (_alike(facts, [value]) for value in node.inputs[:2])
    if node.op_type == "Gather":
        are_numbers = _axis(node, facts) == 0 and indices.content == Content.ROW_NUMBERS
    else:
        is_column = facts.shape(node.inputs[1])[-1] == 1 and indices.content == Content.ROW_NUMBERS
        are_numbers = (is_column or indices.content == Content.ROW_INDICES) and not node.attributes.get_int(
            "batch_dims"
        )
    return (
        are_numbers and (data.axis, data.outer, data.content) == (0, 1, Content.OWN) and equal(indices.span, data.inner)
    )


def _gather(node: ir.Node, facts: Facts) -> Rows:
    data, indices = (facts.rows.get(value) for value in edit.inputs_of(node))
    if indices is None:
        return _with_content(_rowwise(node, facts), node, [_only_first(node, facts)])
    if node.op_type == "Gather":
        leading, found = 0, indices._replace(axis=indices.axis + _axis(node, facts))
    else:
        leading, found = node.attributes.get_int("batch_dims", 0), indices
        expect(indices.axis < len(facts.shape(node.inputs[1])) - 1)
    if indices.axis < leading:
        _alike(facts, node.inputs)
    elif data is not None:
        expect(_picks_own_rows(node, facts))
        return found._replace(content=Content.OWN)
    return _with_content(found, node, [rows for rows in (indices, data) if rows])


def _scatter(node: ir.Node, facts: Facts) -> Rows:
    data, indices, updates = edit.inputs_of(node)
    rows = _alike(facts, [data])
    if indices in facts.rows:
        expect(_picks_own_rows(node, facts))
        expect(_alike(facts, [indices, updates]).axis < len(facts.shape(indices)) - 1)
    else:
        expect(_rowwise(node, facts).axis == rows.axis)
    return _with_content(rows, node, [rows, _alike(facts, [updates])])


def _by_element(node: ir.Node, facts: Facts) -> Rows:
    """GatherElements and ScatterElements."""
    rows = _alike(facts, node.inputs)
    expect(rows.axis != _axis(node, facts))
    return rows


def _attention(node: ir.Node, facts: Facts) -> Rows:
    """After the queries, keys and values come a mask, which may be shared, and more tensors with the batch first."""
    mask = edit.input_at(node, 3)
    rows = _alike(facts, [value for value in edit.inputs_of(node) if value is not mask or value in facts.rows])
    _expect_broadcast(facts, [mask], 4)
    expect(rows.axis == 0 and (mask not in facts.rows or len(facts.shape(mask)) == 4))
    return rows


def _rotary(node: ir.Node, facts: Facts) -> Rows:
    """Its angles are in tables if it has positions, and else have the batch first."""
    x, *angles, last = edit.inputs_of(node)
    has_positions = len(angles) == 2
    expect(not has_positions or facts.rows.keys().isdisjoint(angles))
    batched = [last] if has_positions else [*angles, last]
    _expect_broadcast(facts, batched, 2 if has_positions else 3)
    rows = _alike(facts, [x, *(value for value in batched if value in facts.rows)])
    expect(rows.axis == 0)
    return rows


def _in_last_axes(node: ir.Node, facts: Facts, count: int) -> Rows:
    rows = _only_first(node, facts)
    expect(rows.axis < len(facts.shape(node.outputs[0])) - count and node.attributes.get_int("axis", -1) == -1)
    return rows


def _recurrent(node: ir.Node, facts: Facts) -> list[Rows]:
    axis = 0 if node.attributes.get_int("layout", 0) else 1
    rows = _alike(facts, [value for index in (0, 5, 6) if (value := edit.input_at(node, index))])
    given = [value for index, value in enumerate(node.inputs) if value in facts.rows and index not in (0, 5, 6)]
    lengths = edit.input_at(node, 4)
    expect(rows.axis == axis and given == ([lengths] if lengths else []))
    _alike(facts, [node.inputs[0], *given], same_axis=False)
    rows = _with_content(rows, node, [facts.rows[value] for value in node.inputs if value in facts.rows])
    return [rows._replace(axis=2 * axis), rows, rows][: len(node.outputs)]


_BATCH_FIRST = (
    "Col2Im", "ConvTranspose", "DepthToSpace", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "LpPool", "LRN",
    "SpaceToDepth",
)  # fmt: skip
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_BATCH_FIRST, _batch_first),
    **dict.fromkeys(("ConstantOfShape", "Expand", "Tile"), _spread),
    **dict.fromkeys(("Flatten", "Reshape"), _reshape),
    **dict.fromkeys(("Gather", "GatherND"), _gather),
    **dict.fromkeys(("GatherElements", "ScatterElements"), _by_element),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "AffineGrid": _affine_grid,
    "Attention": _attention,
    "Concat": _concat,
    "GridSample": partial(_batch_first, count=2),
    "OneHot": partial(_in_last_axes, count=1),
    "Pad": _pad,
    "Range": _range,
    "RotaryEmbedding": _rotary,
    "ScatterND": _scatter,
    "Slice": _slice,
    "Trilu": partial(_in_last_axes, count=2),
}
