"""Searches for a small set of layers whose FP32 meets the tolerance. Every trial is a build."""

from collections.abc import Callable, Collection, Iterator, Sequence

import onnx_ir as ir

from trtconv.comparison.decisions import name_of, reads
from trtconv.comparison.report import Layer
from trtconv.graph import edit
from trtconv.graph.precision.rules import FLOATS, MOVES, nodes_in_fp32

_MOST_PRUNING_TRIALS = 24


def find_layers(
    model: ir.Model, ranked: Sequence[Layer], keep_fp32: Collection[str], passes: Callable[[list[str]], bool]
) -> list[str] | None:
    """The layers to add to `keep_fp32`, in the graph's order. None if even all of them are not enough."""
    settled = {name_of(node) for node in nodes_in_fp32(model, "fp16", keep_fp32)}
    tried: set[str] = set()
    for suspects in _growing_sets(model, ranked):
        names = [name for name in suspects if name not in settled]
        if set(names) != tried:
            if passes(names):
                needed = set(_prune(names, passes))
                return [name_of(node) for node in edit.walk(model) if node.name in needed]
            tried = set(names)
    return None


def _growing_sets(model: ir.Model, ranked: Sequence[Layer]) -> Iterator[list[str]]:
    """The worst 1, 2, 4... layers with their sources, and at last all layers. The likeliest come first."""
    by_name = {name_of(node): node for node in model.graph}
    names: dict[str, None] = {}
    for count, layer in enumerate(ranked, 1):
        names |= dict.fromkeys(map(name_of, _with_sources(by_name[layer.name])))
        if count.bit_count() == 1:
            yield list(names)
    floating = [
        node
        for node in edit.walk(model)
        if any(value.dtype in FLOATS for value in (*edit.inputs_of(node), *node.outputs))
        and not edit.is_op(node, "Shape", "Size")
    ]
    yield list(names | dict.fromkeys(map(name_of, floating)))


def _with_sources(layer: ir.Node) -> list[ir.Node]:
    """A layer in FP32 gains nothing from inputs that were rounded before they reached it."""
    group = [layer]
    for node in group:
        if node is layer or edit.is_op(node, *MOVES):
            for value in reads(node):
                if value.dtype in FLOATS and (source := value.producer()) is not None and source not in group:
                    group.append(source)
    return group


def _prune(names: list[str], passes: Callable[[list[str]], bool]) -> list[str]:
    """Drops runs of layers, the least likely first, in ever shorter runs."""
    trials, length = 0, len(names)
    while length > 1:
        length = max(min(length, len(names)) // 2, 1)
        for end in range(len(names), 0, -length):
            rest = names[: max(end - length, 0)] + names[end:]
            if rest and trials < _MOST_PRUNING_TRIALS:
                trials += 1
                names = rest if passes(rest) else names
    return names
