"""In PyTorch a NaN wins every maximum and minimum, and equals nothing. ONNX leaves that open.

The rewrites in `EXACT` make sure of it in any runtime, most of them with a second reduction. Those in `IN_ENGINES` are
for the nodes that only TensorRT gets wrong.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit, inference
from trtconv.graph.kinds import FLOAT, FLOATS, INT64, KEEPS_NAN, NEEDS_FP32
from trtconv.graph.lowering.site import Site
from trtconv.graph.rows import keys

Results = list[ir.Value]
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
_FAR = 1e4  # A position of a grid that is outside any image.


def reached(model: ir.Model, is_special: Callable[[Any], Any], from_data: bool = True) -> set[ir.Value]:
    """The floats that such a value can get to without passing a layer with weights.

    It comes from a constant, and with `from_data` also from an input or from a division of counts.
    """
    data, learned = set(model.graph.inputs), set[ir.Value]()
    found = {value for value in data if value.dtype in FLOATS and from_data}
    for node in edit.walk(model):
        inputs = edit.read_by(node)[: 1 if node.op_type == "CastLike" else None]
        if node.domain or (node.op_type in _PRODUCTS and not data.issuperset(inputs[:2])):
            data.update(node.outputs)
            learned.update(node.outputs)
            continue
        for known in (data, learned) if node.op_type not in ("Shape", "Size") else ():
            known.update(() if known.isdisjoint(inputs) else node.outputs)
        constants = (edit.constant(value) for value in inputs if value.dtype in FLOATS)
        divides = from_data and node.op_type == "Div" and inputs[1] in data and learned.isdisjoint(inputs)
        if divides or not found.isdisjoint(inputs) or any(x is not None and is_special(x).any() for x in constants):
            found.update(value for value in node.outputs if value.dtype in (*FLOATS, None))
    return found


def keep_in_engine(model: ir.Model) -> None:
    """For the nodes that export has marked, and in any file for a TopK of scores that are masked with infinities."""
    marked = {node for node in edit.walk(model, *IN_ENGINES) if node.metadata_props.pop(KEEPS_NAN, None)}
    if ranking := [node for node in edit.walk(model, "TopK") if NEEDS_FP32 not in node.metadata_props]:
        masked = reached(model, np.isinf, from_data=False)
        marked.update(node for node in ranking if node.inputs[0] in masked)
    for node in edit.walk(model):
        if node in marked and edit.inputs_of(node)[0].dtype in FLOATS:
            _replace(node, IN_ENGINES[node.op_type](node, Site(model, node)))
    if marked:
        canonicalize.finish(model)
        inference.infer(model, check=False)


def make_exact(node: ir.Node, emit: Site) -> dict[ir.Value, ir.Value]:
    """For a node of `EXACT` on floats. By each output, gives the one that has taken its place."""
    return _replace(node, EXACT[node.op_type](node, emit))


def _replace(node: ir.Node, outputs: Results) -> dict[ir.Value, ir.Value]:
    results = dict(zip(node.outputs, outputs, strict=False))
    for old, new in results.items():
        edit.substitute(old, new)
    return results


def _flags(emit: Site, x: ir.Value) -> ir.Value:
    return emit.cast(keys.is_nan(emit, x), FLOAT)


def _again(node: ir.Node, emit: Site, *inputs: Any, **changed: Any) -> Results:
    """The node on other leading inputs."""
    given: list[Any] = [*inputs, *node.inputs[len(inputs) :]]
    copy = emit.node(node.op_type, given, edit.attributes_of(node) | changed, len(node.outputs))
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        holds_places = old.index() or node.op_type in ("ArgMax", "ArgMin")
        new.type, new.shape = ir.TensorType(INT64) if holds_places else given[0].type, old.shape
    return list(copy.outputs)


def _put(emit: Site, condition: ir.Value, number: float, x: ir.Value) -> ir.Value:
    return emit("Where", condition, emit.constant(number, x.dtype), x)


def _extreme(node: ir.Node, emit: Site) -> Results:
    found = emit("ReduceMax", _flags(emit, edit.inputs_of(node)[0]), *node.inputs[1:], **edit.attributes_of(node))
    return [_put(emit, emit("Greater", found, 0.0), math.nan, _again(node, emit)[0])]


def _place_of_extreme(node: ir.Node, emit: Site) -> Results:
    flags, given = _flags(emit, edit.inputs_of(node)[0]), edit.attributes_of(node)
    found = emit.over_axes("ReduceMax", flags, [given.get("axis", 0)], keepdims=given.get("keepdims", 1))
    (first,) = _again(node, emit, flags if node.op_type == "ArgMax" else emit("Neg", flags))
    return [emit("Where", emit("Greater", found, 0.0), first, _again(node, emit)[0])]


def _pool(node: ir.Node, emit: Site) -> Results:
    """A window of only -∞ gives that, and not the lowest number. An index points to its window's last NaN."""
    x = edit.inputs_of(node)[0]
    is_nan, (values, *indices) = keys.is_nan(emit, x), _again(node, emit)
    ranks = _put(emit, is_nan, 2, emit.cast(emit("Greater", x, -math.inf), x.dtype or FLOAT))
    best = _again(node, emit, ranks)[0]
    found = emit("Greater", best, 1.0)
    results = [_put(emit, found, math.nan, _put(emit, emit("Less", best, 1.0), -math.inf, values))]
    if indices:
        flags = emit("Reshape", emit.cast(is_nan, ir.DataType.DOUBLE), [-1])
        rising = emit("Reshape", emit("Mul", emit("CumSum", flags, 0), flags), emit("Shape", x))
        results.append(emit("Where", found, _again(node, emit, rising)[1], indices[0]))
    return results


def _scatter(node: ir.Node, emit: Site) -> Results:
    if node.attributes.get_string("reduction") not in ("max", "min"):
        return []
    base, index, source = edit.inputs_of(node)
    (found,) = _again(node, emit, _flags(emit, base), index, _flags(emit, source), reduction="max")
    return [_put(emit, emit("Greater", found, 0.0), math.nan, _again(node, emit)[0])]


def _unique(node: ir.Node, emit: Site) -> Results:
    """Each NaN is a value of its own. PyTorch has no order for rows that hold one."""
    if "axis" in node.attributes:
        return []
    flat = emit("Reshape", edit.inputs_of(node)[0], [-1])
    length = emit("Shape", flat)
    values, order = emit.node("TopK", [flat, length], {"largest": 0}, 2).outputs
    values.type, order.dtype = flat.type, INT64
    turns = emit("Range", 0, emit("Squeeze", length), 1)
    repeats = emit(
        "And", emit("Greater", turns, 0), emit("Equal", values, emit("Gather", values, emit("Sub", turns, 1)))
    )
    is_first = emit("Not", repeats)
    starts = emit("Compress", turns, is_first)
    inverse = emit("ScatterElements", order, order, emit("Sub", emit("CumSum", emit.cast(is_first, INT64), 0), 1))
    ends = emit("Slice", emit("Concat", starts, length, axis=0), [1], [2**62])
    return [emit("Gather", values, starts), emit("Gather", order, starts), inverse, emit("Sub", ends, starts)]


def _clip(node: ir.Node, emit: Site) -> Results:
    x = edit.inputs_of(node)[0]
    for op_type, bound in zip(("Max", "Min"), node.inputs[1:], strict=False):
        x = x if bound is None else emit(op_type, x, bound)
    return [x]


def _leaky(node: ir.Node, emit: Site) -> Results:
    x, slope = edit.inputs_of(node)
    return [emit("Where", emit("Greater", x, 0.0), x, emit("Mul", x, slope))]


def _elementwise(node: ir.Node, emit: Site) -> Results:
    (result,) = _again(node, emit)
    for x in edit.inputs_of(node):
        if (array := edit.constant(x)) is None or np.isnan(array).any():
            result = _put(emit, keys.is_nan(emit, x), math.nan, result)
    return [result]


def _top(node: ir.Node, emit: Site) -> Results:
    """TensorRT gives the index -1 for a NaN, and for the infinity that comes last."""
    x, exact = edit.inputs_of(node)[0], Site(emit.model, node)
    exact.keep_fp32()
    order = _again(node, exact, keys.finite(exact, x))[1]
    return [emit("GatherElements", x, order, axis=node.attributes.get_int("axis", -1)), order]


def _sample(node: ir.Node, emit: Site) -> Results:
    """PyTorch's CUDA kernel takes a NaN for a position far before the image."""
    image, grid = edit.inputs_of(node)
    given = edit.attributes_of(node)
    if given.get("padding_mode") != "border" and (given.get("padding_mode", "zeros"), given.get("mode")) != (
        "zeros",
        "nearest",
    ):
        return []
    return _again(node, emit, image, _put(emit, keys.is_nan(emit, grid), -_FAR, emit("Clip", grid, -_FAR, _FAR)))


IN_ENGINES: dict[str, Callable[[ir.Node, Site], Results]] = {
    **dict.fromkeys(("Clip", "HardSigmoid", "Max", "Min", "Relu"), _elementwise),
    "GridSample": _sample,
    "TopK": _top,
}
EXACT: dict[str, Callable[[ir.Node, Site], Results]] = {
    **dict.fromkeys(("ArgMax", "ArgMin"), _place_of_extreme),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _extreme),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    "Clip": _clip,
    "MaxPool": _pool,
    "PRelu": _leaky,
    "Unique": _unique,
}
