"""Runs an ONNX graph on the CPU: standard nodes in ONNX Runtime, and ours through their PyTorch references."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv import limits, state
from trtconv.arrays import Array
from trtconv.errors import Error, import_extra
from trtconv.graph import edit, nodes
from trtconv.graph.lowering import nearest
from trtconv.graph.nodes import require_portable
from trtconv.runtime import edge_values, rows, segments
from trtconv.runtime.sequence import Sequence as FrameSequence
from trtconv.signature import join_inputs, specs_of

Scope = dict[ir.Value, Any]
Step = Callable[[Scope], None]
Watch = Callable[[ir.Value, Any], None]  # It is shown each input and each computed tensor.
_WATCHED_AT_ONCE = 32  # Nodes, whose results are all in memory.


class CpuModel:
    """A converted model, called as an Engine is. Any number of threads may call it."""

    def __init__(self, model: ir.Model, watch: Watch | None = None) -> None:
        require_portable(model)
        self.inputs, self.outputs = specs_of(model.graph.inputs), specs_of(model.graph.outputs)
        self.limits = limits.of_model(model)
        self.state = state.find(self.inputs, self.outputs, self.limits)
        model = nearest.at_any_size(model)
        self._program = _Program(model, model.graph, watch)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        named = join_inputs(inputs, named, self.inputs)
        arrays = [spec.accept(named[name]) for name, spec in self.inputs.items()]
        limits.check(self.limits, {name: array.shape for name, array in zip(self.inputs, arrays, strict=True)})
        return rows.trim_rows(dict(zip(self.outputs, self._program.run(arrays, {}), strict=True)))

    def sequence(self) -> FrameSequence:
        return FrameSequence(self)

    def healthy(self) -> bool:
        return True


def _nested(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for graph in edit.subgraphs(node).values():
        yield from graph.all_nodes()


def _reads(group: Sequence[ir.Node]) -> list[ir.Value]:
    """What these nodes and their subgraphs take from outside."""
    inner = [each for node in group for each in _nested(node)]
    graphs = [graph for node in inner for graph in edit.subgraphs(node).values()]
    own = {value for node in inner for value in node.outputs}
    own.update(value for graph in graphs for value in (*graph.inputs, *graph.initializers.values()))
    read = [value for node in inner for value in edit.inputs_of(node)] + [
        value for graph in graphs for value in graph.outputs
    ]
    return [value for value in dict.fromkeys(read) if value not in own]


def _fetch(scope: Scope, value: ir.Value | None) -> Any:
    return scope[value] if value in scope else edit.constant(value)


class _Program:
    """A graph as runs of standard nodes, with single nodes of ours between them."""

    def __init__(self, model: ir.Model, graph: ir.Graph, watch: Watch | None) -> None:
        def is_standard(node: ir.Node) -> bool:
            return all(map(segments.can_run, _nested(node))) and not (watch and edit.is_op(node, "If", "Loop"))

        self._graph, self._watch = graph, watch
        groups: list[tuple[bool, list[ir.Node]]] = []
        runs = itertools.groupby(graph, lambda x: (is_standard(x), edge_values.needs_a_look(model, x) and x))
        for (standard, _), found in runs:
            run = list(found)
            size = 1 if not standard else _WATCHED_AT_ONCE if watch else len(run)
            groups += [(standard, run[start : start + size]) for start in range(0, len(run), size)]
        self._steps: list[tuple[Step, list[ir.Value], set[ir.Value]]] = []
        needed = set(graph.outputs)
        for standard, group in reversed(groups):
            reads = _reads(group)
            writes = [value for node in group for value in node.outputs if value in needed or (watch and value.uses())]
            if writes:
                step = _segment(model, group, reads, writes) if standard else _single_step(model, group[0], watch)
                self._steps.insert(0, (step, writes, {*reads, *writes} - needed))
                needed.update(reads)

    def run(self, arguments: Sequence[Any], outer: Scope) -> list[Any]:
        scope = outer | dict(zip(self._graph.inputs, arguments, strict=True))
        self._show(self._graph.inputs, scope)
        for step, writes, last_used in self._steps:
            step(scope)
            self._show(writes, scope)
            for value in last_used:
                scope.pop(value, None)
        return [_fetch(scope, value) for value in self._graph.outputs]

    def _show(self, values: Sequence[ir.Value], scope: Scope) -> None:
        if self._watch:
            for value in values:
                self._watch(value, scope.get(value))


def _segment(model: ir.Model, group: list[ir.Node], reads: list[ir.Value], writes: list[ir.Value]) -> Step:
    segment = segments.Segment(model, group, reads, writes)
    node = group[0] if edge_values.needs_a_look(model, group[0]) else None  # It is alone in its group.

    def step(scope: Scope) -> None:
        results = edge_values.computed(node, [_fetch(scope, value) for value in edit.inputs_of(node)]) if node else None
        results = results or segment([_fetch(scope, value) for value in segment.feeds])
        scope.update(zip(writes, results, strict=True))

    return step


def _single_step(model: ir.Model, node: ir.Node, watch: Watch | None) -> Step:
    operator = nodes.operator_of(node)
    programs = {name: _Program(model, graph, watch) for name, graph in edit.subgraphs(node).items()}
    if operator is None and not edit.is_op(node, "If", "Loop", "Scan"):
        with nodes.at_layer(node):
            raise Error("it cannot run on a CPU. Cut the graph before it with `trtconv convert --outputs`.")
    if operator is not None:
        run_node = import_extra("trtconv_torch.cpu_nodes", "torch", edge_values.PURPOSE).run_node
        attributes = nodes.own_attributes(node)

    def step(scope: Scope) -> None:
        inputs = [_fetch(scope, value) for value in node.inputs]
        if operator is not None:
            with nodes.at_layer(node):
                results = run_node(operator, inputs, attributes)
        elif node.op_type == "If":
            results = programs["then_branch" if inputs[0].item() else "else_branch"].run([], scope)
        elif node.op_type == "Scan":
            results = _scan(programs["body"], inputs, node, scope)
        else:
            results = _loop(programs["body"], inputs, len(node.outputs), scope)
        scope.update(zip(node.outputs, results, strict=False))

    return step


def _loop(body: _Program, inputs: list[Any], output_count: int, scope: Scope) -> list[Any]:
    limit, condition, *carried = inputs
    scans: list[list[Array]] = [[] for _ in range(output_count - len(carried))]
    going = np.array(True) if condition is None else condition
    for turn in itertools.count() if limit is None else range(limit.item()):
        if not going.item():
            break
        answer, *results = body.run([np.array(turn), going, *carried], scope)
        going = going if condition is None else answer
        carried, scanned = results[: len(carried)], results[len(carried) :]
        for scan, item in zip(scans, scanned, strict=False):
            scan.append(item)
    return [*carried, *(np.stack(scan) if scan else np.zeros(0, np.float32) for scan in scans)]


def _scan(body: _Program, inputs: list[Any], node: ir.Node, scope: Scope) -> list[Any]:
    attributes = edit.attributes_of(node)
    kept = len(inputs) - attributes["num_scan_inputs"]

    def orders(side: str) -> Iterator[tuple[int, int]]:
        axes, backwards = (
            attributes.get(f"scan_{side}_{name}", itertools.repeat(0)) for name in ("axes", "directions")
        )
        return ((axis, -1 if backward else 1) for axis, backward in zip(axes, backwards, strict=False))

    state, turns = inputs[:kept], []
    series = [np.moveaxis(x, axis, 0)[::step] for x, (axis, step) in zip(inputs[kept:], orders("input"), strict=False)]
    for items in zip(*series, strict=True):
        results = body.run([*state, *(np.asarray(item, order="C") for item in items)], scope)
        state = results[:kept]
        turns.append(results[kept:])
    scanned = zip(zip(*turns, strict=True), orders("output"), strict=False)
    return [*state, *(np.stack(items[::step], axis) for items, (axis, step) in scanned)]
