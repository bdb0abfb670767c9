"""Runs an ONNX graph on the CPU: standard nodes in ONNX Runtime, and ours through their PyTorch references."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.converter import require_portable
from trtconv.errors import Error, import_extra
from trtconv.graph import canonicalize, edit, model_file, nodes
from trtconv.runtime import rows
from trtconv.signature import join_inputs, specs_of

Scope = dict[ir.Value, Any]
Step = Callable[[Scope], None]
_PURPOSE = "running an ONNX file on the CPU"


class CpuModel:
    """A converted model, called as an Engine is. Any number of threads may call it."""

    def __init__(self, model: ir.Model) -> None:
        require_portable(model)
        self.inputs, self.outputs = specs_of(model.graph.inputs), specs_of(model.graph.outputs)
        self._program = _Program(model, model.graph)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        named = join_inputs(inputs, named, self.inputs)
        arrays = [spec.accept(named[name]) for name, spec in self.inputs.items()]
        return rows.trim_rows(dict(zip(self.outputs, self._program.run(arrays, {}), strict=True)))

    def healthy(self) -> bool:
        return True


def _subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    return {
        name: attribute.value for name, attribute in node.attributes.items() if attribute.type == ir.AttributeType.GRAPH
    }


def _nested(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for graph in _subgraphs(node).values():
        yield from graph.all_nodes()


def _reads(group: Sequence[ir.Node]) -> list[ir.Value]:
    """What these nodes and their subgraphs take from outside."""
    inner = [each for node in group for each in _nested(node)]
    graphs = [graph for node in inner for graph in _subgraphs(node).values()]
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

    def __init__(self, model: ir.Model, graph: ir.Graph) -> None:
        self._graph = graph
        groups: list[tuple[bool, list[ir.Node]]] = []
        for standard, found in itertools.groupby(graph, lambda node: all(map(canonicalize.is_standard, _nested(node)))):
            run = list(found)
            groups += [(True, run)] if standard else [(False, [node]) for node in run]
        self._steps: list[tuple[Step, set[ir.Value]]] = []
        needed = set(graph.outputs)
        for standard, group in reversed(groups):
            reads = _reads(group)
            writes = [value for node in group for value in node.outputs if value in needed]
            if writes:
                step = _segment(model, group, reads, writes) if standard else _single_step(model, group[0])
                self._steps.insert(0, (step, set(reads) - needed))
                needed.update(reads)

    def run(self, arguments: Sequence[Any], outer: Scope) -> list[Any]:
        scope = outer | dict(zip(self._graph.inputs, arguments, strict=True))
        for step, last_used in self._steps:
            step(scope)
            for value in last_used:
                scope.pop(value, None)
        return [_fetch(scope, value) for value in self._graph.outputs]


def _segment(model: ir.Model, group: list[ir.Node], reads: list[ir.Value], writes: list[ir.Value]) -> Step:
    onnxruntime = import_extra("onnxruntime", "torch", _PURPOSE)
    weights = [value for value in reads if value.is_initializer()]
    if sum(value.const_value.nbytes for value in weights if value.const_value) > model_file.LARGEST_INLINE_BYTES:
        weights = []  # They do not fit into a serialised model, so they are fed as inputs.
    feeds = [value for value in reads if value not in weights]
    view = ir.GraphView(feeds, writes, nodes=group, initializers=weights, name="segment")
    proto = ir.to_proto(
        ir.Model(
            ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports)), ir_version=min(model.ir_version, 10)
        )
    )
    ir.serde.serialize_graph_into(proto.graph, view)  # type: ignore[arg-type]
    proto.graph.ClearField("value_info")
    for port in (*proto.graph.input, *proto.graph.output):
        port.type.tensor_type.ClearField("shape")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # A model may have hundreds of segments.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    place = f"the layers from '{group[0].name}' to '{group[-1].name}'"
    try:
        session = onnxruntime.InferenceSession(_with_weights(proto, view), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions have no common base.
        raise Error(f"ONNX Runtime cannot load {place}: {error}") from None

    def step(scope: Scope) -> None:
        try:
            results = session.run(None, {value.name: _fetch(scope, value) for value in feeds})
        except Exception as error:
            raise Error(f"ONNX Runtime cannot run {place}: {error}") from None
        scope.update(zip(writes, results, strict=True))

    return step


def _with_weights(proto: Any, view: ir.GraphView) -> bytes:
    for stored, value in zip(proto.graph.initializer, view.initializers.values(), strict=True):
        if stored.external_data:
            stored.CopyFrom(ir.to_proto(ir.tensor(np.array(edit.constant(value)), name=value.name)))
    return bytes(proto.SerializeToString())


def _single_step(model: ir.Model, node: ir.Node) -> Step:
    operator = nodes.operator_of(node)
    programs = {name: _Program(model, graph) for name, graph in _subgraphs(node).items()}
    if operator is None and not edit.is_op(node, "If", "Loop"):
        with nodes.at_layer(node):
            raise Error("it cannot run on a CPU. Cut the graph before it with `trtconv convert --outputs`.")
    if operator is not None:
        run_node = import_extra("trtconv_torch.cpu_nodes", "torch", _PURPOSE).run_node
        attributes = nodes.own_attributes(node)

    def step(scope: Scope) -> None:
        inputs = [_fetch(scope, value) for value in node.inputs]
        if operator is not None:
            with nodes.at_layer(node):
                results = run_node(operator, inputs, attributes)
        elif node.op_type == "If":
            results = programs["then_branch" if inputs[0].item() else "else_branch"].run([], scope)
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
