"""Traces each phase of a model with state, and makes one graph of them, with the state among its inputs and outputs."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnx_ir as ir

from trtconv import limits, state
from trtconv.errors import Error, quoted
from trtconv.graph import canonicalize, edit
from trtconv.graph.nodes import MARKER_DOMAIN
from trtconv.limits import Term
from trtconv.signature import NEXT_SUFFIX, STATE_SUFFIX
from trtconv_torch import markers
from trtconv_torch.exporting import capture
from trtconv_torch.exporting.state import merging
from trtconv_torch.exporting.state.layouts import Port
from trtconv_torch.exporting.state.phases import Phases, unused
from trtconv_torch.exporting.state.steps import Sizes, Step

_PHASE = "phase"  # The state that says which phase a frame is in.
Capture = Callable[[capture.Tracer], tuple[ir.Model, capture.Trace]]


@dataclass(frozen=True)
class Carried:
    """The graph has the model's own inputs and outputs first, and then those of `pairs`."""

    graph: ir.Model
    traces: list[capture.Trace]
    pairs: dict[str, state.State]  # By the path in the model.

    def limits(self) -> list[limits.Limit]:
        sizes = ((each.input, axis, size) for each in self.pairs.values() for axis, size in enumerate(each.sizes))
        return [state.size_limit(name, axis, size) for name, axis, size in sizes if not isinstance(size, int)]


def carry(tracer: capture.Tracer, phases: Phases | None, capture_with: Capture) -> Carried:
    """Without phases, it is the one trace of a model without state."""
    if phases is None:
        graph, trace = capture_with(tracer)
        return Carried(graph, [trace], {})
    model = tracer.model
    ports, sizes = ports_of(phases), dict[Port | int, Sizes]()
    graphs, traces, outputs = list[ir.Model](), list[capture.Trace](), list[merging.Outputs]()
    for index, (graph, trace) in enumerate(each_phase(tracer, phases, sizes, capture_with)):
        call, first = model.last_call, (traces[0] if traces else trace).outputs
        if (call.returned, call.written) != (first["returned"], first["written"]):
            raise Error(
                f"the model returns {quoted(call.returned)} on frame {index + 1}, and {quoted(first['returned'])} on "
                "the first. An engine gives the same outputs on every frame."
            )
        canonicalize.normalise(graph)
        merging.rename_data_sizes(graph.graph, index)
        keys = [*range(len(call.returned) + len(call.written)), *call.flags, *call.state.ports]
        outputs.append(dict(zip(keys, graph.graph.outputs, strict=True)))
        graph.graph.outputs.clear()
        graphs.append(graph)
        traces.append(trace)
    model.last_call.flags = list(dict.fromkeys(name for trace in traces for name in trace.outputs["flags"]))
    inputs, results = _merged(graphs, outputs, ports, phases)
    own = [results[key] for key in (*range(len(call.returned) + len(call.written)), *model.last_call.flags)]
    whole, pairs = graphs[-1].graph, dict[str, state.State]()
    whole.outputs.extend(own)
    for key in _needed(whole, inputs, results, own):
        path = unused(key.name if isinstance(key, Port) else _PHASE, pairs)
        taken = [each.input.removesuffix(STATE_SUFFIX) for each in pairs.values()]
        name = unused(re.sub(r"\W+", ".", path, flags=re.ASCII).strip("."), taken)
        terms = sizes[key] if isinstance(key, Port) else ()
        pairs[path] = state.State(name + STATE_SUFFIX, name + NEXT_SUFFIX, terms or (1,))
        whole.inputs.append(inputs[key])
        whole.outputs.append(results.get(key, inputs[key]))
    canonicalize.finish(graphs[-1])
    return Carried(graphs[-1], traces, pairs)


def ports_of(phases: Phases) -> list[Port]:
    entries = (entry for phase in phases.each for entry in phase.layout.values())
    return list(dict.fromkeys(entry for entry in entries if isinstance(entry, Port)))


def each_phase(
    tracer: capture.Tracer,
    phases: Phases,
    sizes: dict[Port | int, Sizes],
    make: Callable[[capture.Tracer], capture.Made],
) -> Iterator[capture.Made]:
    """What `make` gives, which traces a frame. It fills `sizes`, where the first trace to find one decides."""
    sizes |= {port: _first_sizes(port, tracer) for port in phases.each[0].layout.values() if isinstance(port, Port)}
    for index, phase in enumerate(phases.each):
        with mock.patch.object(tracer.model, "step", Step(phases, index, ports_of(phases), sizes, tracer.names)):
            made = make(dataclasses.replace(tracer, followed=phase.followed))
        sizes |= tracer.model.last_call.state.sizes | sizes
        yield made


def _first_sizes(port: Port, tracer: capture.Tracer) -> tuple[Term, ...]:
    """Of a state that starts as zeros."""
    like = tracer.model.state_axes.get(port.name, {})
    terms = {axis: ("size", tracer.names[index], other) for axis, (index, other) in like.items()}
    return tuple(terms.get(axis, size) for axis, size in enumerate(port.shape))


def _merged(
    graphs: Sequence[ir.Model], outputs: Sequence[merging.Outputs], ports: Sequence[Port], phases: Phases
) -> tuple[merging.Outputs, merging.Outputs]:
    """Leaves all in the last graph. Gives the state's inputs and all results, by their keys."""
    whole = graphs[-1].graph
    inputs: merging.Outputs = {
        _PHASE: ir.Value(name=_PHASE, shape=ir.Shape([1]), type=ir.TensorType(ir.DataType.INT32))
    }
    for graph, results in zip(graphs, outputs, strict=True):
        graphs[-1].opset_imports.update(graph.opset_imports)
        shared = dict(zip(graph.graph.inputs, whole.inputs, strict=True))
        for node in [node for node in graph.graph if node.op_identifier()[:2] == (MARKER_DOMAIN, markers.STATE_INPUT)]:
            port, (value,) = ports[int(np.asarray(edit.constant(node.inputs[1])))], node.outputs
            shared[value] = inputs.setdefault(port, ir.Value(name=port.name, shape=value.shape, type=value.type))
        for old, new in shared.items():
            old.replace_all_uses_with(new)
        results.update({key: shared[value] for key, value in results.items() if value in shared})
        graph.graph.remove([marker for value in shared if (marker := value.producer())], safe=True)
    emit, results = edit.Emitter(whole, "state"), dict(outputs[-1])
    is_passed_on = {
        port: all(_copied(each[port]) is value for each in outputs[1:] if port in each)
        for port, value in inputs.items()
    }
    results[_PHASE] = emit.constant([phases.again], ir.DataType.INT32)
    for index in reversed(range(len(graphs) - 1)):
        start = edit.Emitter(whole[0]) if len(whole) else emit
        start.prefix = "state"
        condition = start("Equal", start("Reshape", inputs[_PHASE], np.zeros(0, np.int64)), np.int32(index))
        theirs = merging.absorb(whole, graphs[index].graph, outputs[index], condition)
        theirs[_PHASE] = emit.constant([index + 1], ir.DataType.INT32)
        for key in {**results, **theirs}:
            # A flag that a phase lacks is not set. A state that it lacks is not read by the next frame.
            if isinstance(key, str) and not (key in theirs and key in results):
                absent = emit.constant([0], ir.DataType.INT32)
            else:
                absent = results[key] if key in results else theirs[key]
            chosen, other = theirs.get(key, absent), results.get(key, absent)
            if isinstance(key, int) and chosen is not other and not all(map(merging.has_known_shape, (chosen, other))):
                raise Error(
                    f"output {key} has a size that depends on the data, and frame {index + 1} computes it in another "
                    "way than the next. Filter the rows in one place, after the branch on the state."
                )
            results[key] = merging.select(emit, condition, chosen, other)
    for port in ports if phases.again else ():
        if is_passed_on.get(port) and port in theirs:
            _inline_cache(whole, inputs[port], theirs[port])
    return inputs, results


def _copied(value: ir.Value) -> ir.Value:
    """What it is a copy of, or itself."""
    while (node := edit.producer(value, "Identity", "Cast")) and edit.inputs_of(node)[0].dtype == value.dtype:
        value = edit.inputs_of(node)[0]
    return value


def _inline_cache(graph: ir.Graph, carried: ir.Value, made: ir.Value) -> None:
    """A tensor that the first frame makes of constants and sizes, and that later frames only pass on, is no state."""
    if (made.is_initializer() or made in merging.fixed_values(graph)) and carried not in edit.ancestors([made]):
        carried.replace_all_uses_with(made)
        for node in made.consumers():
            if (
                edit.is_op(node, "Where")
                and node.inputs[1] is node.inputs[2] is made
                and made.shape == node.outputs[0].shape
            ):
                node.outputs[0].replace_all_uses_with(made)
        graph.sort()


def _needed(
    graph: ir.Graph, inputs: merging.Outputs, results: merging.Outputs, own: Sequence[ir.Value]
) -> list[Port | str]:
    """The state on which the model's outputs depend, on this frame or on a later one."""
    needed: list[Port | str] = []
    while True:
        read = edit.ancestors([*own, *(results[key] for key in needed if key in results)])
        found = [key for key, value in inputs.items() if value in read]
        if found == needed:
            return needed
        needed = found
