"""Constant folding. It relies only on sizes that follow from the inputs, never on those that a file states."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.graph import canonicalize, edit
from trtconv.graph.folding import axes, evaluate, simplify
from trtconv.graph.folding.sizes import Sizes
from trtconv.operators.shapes import is_static

# A larger result is stored only if it is no larger than the inputs that it replaces.
LARGEST_NEW = 2**18
# The elements of all results together, beyond those of the file's own weights several times over.
_BUDGET, _PASSES_OVER_WEIGHTS = 2**28, 16
# Whether to compute a node, given the elements of its results and of the constants that only it reads.
Policy = Callable[[ir.Node, int, int], bool]


def _is_small(_: ir.Node, size: int, freed: int) -> bool:
    return size <= max(freed, LARGEST_NEW)


def fold_constants(model: ir.Model, admits: Policy = _is_small, budget: int = _BUDGET) -> None:
    with axes.distrusted(model):
        sizes, pending = Sizes(model), deque(model.graph)
        weights = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
        budget += _PASSES_OVER_WEIGHTS * sum(tensor.size for tensor in weights if tensor is not None)
        while pending:
            node = pending.popleft()
            if node.graph is None:
                continue
            is_sound = sizes.visit(node)
            if results := _known_sizes(node, sizes) or (_compute(node, admits) if is_sound and budget > 0 else None):
                budget -= sum(result.size for result in results)
                _replace(node, results)
            elif (added := simplify.simplify(model, node, is_sound)) is not None:
                pending.extendleft(reversed(added))
            else:
                pending.extendleft(reversed([each for graph in edit.subgraphs(node).values() for each in graph]))
        canonicalize.finish(model)
    canonicalize.drop_identities(model)
    canonicalize.finish(model)


def _known_sizes(node: ir.Node, sizes: Sizes) -> list[Array] | None:
    """The results of a node that only picks static sizes from a shape."""
    if not node.outputs or _is_constant_output(node):
        return None
    results = []
    for value in node.outputs:
        entries = sizes.entries(value)
        if entries is None or value.dtype is None or not entries.size or not is_static(entries.ravel().tolist()):
            return None
        results.append(entries.astype(value.dtype.numpy()))
    return results


def _is_constant_output(node: ir.Node) -> bool:
    return edit.is_op(node, "Identity") and any(value.is_graph_output() for value in node.outputs)


def _compute(node: ir.Node, admits: Policy) -> list[Array] | None:
    inputs = edit.inputs_of(node)
    if not evaluate.is_known(node) or _is_constant_output(node) or not inputs:
        return None
    if not all(value.is_initializer() and not value.is_graph_input() for value in inputs):
        return None
    if any(value.dtype in (None, ir.DataType.STRING) for value in (*inputs, *node.outputs)):
        return None
    arrays, shapes = [edit.constant(value) for value in node.inputs], [edit.shape_of(value) for value in node.outputs]
    if node.op_type == "NonZero":  # Its size is not known beforehand, but its input bounds it.
        bounds = [(array.ndim, array.size) for array in arrays if array is not None]
    elif len(bounds := [shape for shape in shapes if shape is not None and is_static(shape)]) < len(shapes):
        return None
    freed = sum(value.const_value.size for value in set(inputs) if value.const_value and len(value.consumers()) == 1)
    results = evaluate.evaluate(node, arrays) if admits(node, sum(map(math.prod, bounds)), freed) else None
    if results is None or (node.op_type != "NonZero" and [result.shape for result in results] != shapes):
        return None
    with np.errstate(all="ignore"):
        return [x.astype(value.dtype.numpy(), copy=False) for x, value in zip(results, node.outputs, strict=True)]  # type: ignore[union-attr]


def _replace(node: ir.Node, results: list[Array]) -> None:
    emit, inputs = edit.Emitter(node), edit.inputs_of(node)
    for value, result in zip(node.outputs, results, strict=True):
        edit.redirect(emit, value, emit.constant(result))
    emit.graph.remove(node, safe=True)
    for value in set(inputs):  # A chain over large weights would otherwise hold every step.
        if value.is_initializer() and not (value.uses() or value.is_graph_output()) and value.graph and value.name:
            del value.graph.initializers[value.name]
