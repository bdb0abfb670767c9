"""`reshape` and `contiguous` give a view at some sizes and a copy at others, and a trace takes the copy.

That matters only if the model then writes to one of the two tensors and reads the other. The sizes at which PyTorch
would copy then become a limit.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from trtconv_torch.exporting import places
from trtconv_torch.exporting.guards import Origin
from trtconv_torch.internals import tracing
from trtconv_torch.internals.dispatch import pytree

_aten = torch.ops.aten
_MAY_COPY = (_aten.contiguous, _aten.flatten, _aten.ravel, _aten.reshape, _aten.reshape_as)


def conditions(program: torch.export.ExportedProgram) -> dict[sympy.Basic, Origin]:
    nodes = list(program.graph.nodes)
    writes: dict[Any, list[int]] = {}
    for turn, node in enumerate(nodes):
        for memory in _memories(node.kwargs.get("out", node.args[:1])) if tracing.writes_to_input(node.target) else ():
            writes.setdefault(memory, []).append(turn)
    if not writes:
        return {}
    last_reads = {
        memory: turn for turn, node in enumerate(nodes) if _reads(node) for memory in _memories(node.all_input_nodes)
    }
    found = {}
    for turn, node in enumerate(nodes):
        if getattr(node.target, "overloadpacket", None) not in _MAY_COPY:
            continue
        pair = list(_memories([node.args[0], node]))
        orders = itertools.permutations(pair) if len(set(pair)) == 2 else ()
        matters = any(turn < write < last_reads.get(b, 0) for a, b in orders for write in writes.get(a, ()))
        if matters and (condition := _copies(node)).free_symbols:
            found[condition] = Origin(places.of_node(node))
    return found


def _reads(node: fx.Node) -> bool:
    """Not only a size."""
    return not isinstance(node.meta.get("val"), tracing.Symbolic)


def _memories(nodes: Any) -> Iterator[Any]:
    values = [node.meta.get("val") for node in pytree.tree_leaves(nodes) if isinstance(node, fx.Node)]
    tensors = (value for value in pytree.tree_leaves(values) if isinstance(value, Tensor))
    return (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)


def _copies(node: fx.Node) -> sympy.Basic:
    """It does where two axes that it merges, with only sizes of 1 between them, do not follow each other in memory."""
    source, result = node.all_input_nodes[0].meta["val"], node.meta["val"]
    sizes, strides, new = ([*map(tracing.expression, each)] for each in (source.shape, source.stride(), result.shape))
    if node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        sizes, strides = ([each[0], *each[2:], each[1]] for each in (sizes, strides))
    borders = [math.prod(new[:axis]) for axis in range(len(new))]
    if node.target.overloadpacket is _aten.contiguous:  # type: ignore[union-attr]
        sizes, strides, borders = [*sizes, 2], [*strides, sympy.Rational(1, 2)], []  # So the last stride must be 1.
    ways = [
        sympy.And(
            sympy.Ne(sizes[first], 1),
            sympy.Ne(sizes[second], 1),
            sympy.Ne(strides[first], strides[second] * sizes[second]),
            *(sympy.Eq(size, 1) for size in sizes[first + 1 : second]),
            *(sympy.Ne(math.prod(sizes[: first + 1]), border) for border in borders),
        )
        for first, second in itertools.combinations(range(len(sizes)), 2)
    ]
    return sympy.Or(*ways)
