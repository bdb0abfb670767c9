"""For each layer: the error so far, the error that it alone adds, and its range."""

import math
from collections.abc import Callable, Collection, Iterator

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.comparison.cases import Arrays
from trtconv.comparison.decisions import Decisions, name_of, reads
from trtconv.comparison.differences import difference, rounded
from trtconv.comparison.probes import Probe, held_names
from trtconv.comparison.report import UNMEASURED, Layer
from trtconv.comparison.runners import Runner
from trtconv.errors import Error
from trtconv.graph import edit, inference
from trtconv.graph.precision.retype import retype
from trtconv.graph.precision.rules import HALF, LARGEST_HALF, MOVES, nodes_in_fp32

# Layers are measured a chunk at a time. One chunk's tensors, in FP32, and its layers are at most this many.
CHUNK_BYTES = 2**28
CHUNK_LAYERS = 256
_SMALLEST_NORMAL_HALF = 2.0**-14


class LayerAnalysis:
    """Each chunk takes three runs: FP32 and FP16 with its tensors shown, and its layers apart, fed FP32's tensors."""

    def __init__(self, runner: Runner, model: ir.Model, inputs: Arrays, keep_fp32: Collection[str]) -> None:
        self._runner, self._inputs = runner, inputs
        self._model = inference.at_shapes(model, {name: array.shape for name, array in inputs.items()})
        self._decisions = Decisions(self._model)
        self._depths = {node: depth for depth, node in enumerate(self._decisions.layers)}
        self.notes: list[str] = []

        # A part of the model would be typed by other rules than the whole, so the whole decides.
        typed = self._model.clone()
        kept = nodes_in_fp32(typed, "fp16", keep_fp32)
        self._kept = {name_of(node) for node in kept}
        values = {name_of(value): value for node in typed.graph for value in node.outputs}
        originals = {name_of(node): node for node in typed.graph}
        retype(typed, HALF, kept)
        self._half_tensors = {name for name, value in values.items() if value.dtype == HALF}
        self._half_ports = {
            (name, index)
            for name, node in originals.items()
            for index, value in enumerate(node.inputs)
            if value is not None and value.dtype == HALF
        }

    def ranked(self, advance: Callable[[int, int], None]) -> list[Layer]:
        """Where an overflow makes several errors infinite, the earliest layer comes first."""
        layers: list[Layer] = []
        for chunk in self._chunks():
            advance(self._depths[chunk[0]], len(self._depths))
            try:
                layers += self._measure(chunk)
            except Error as error:
                self.notes.append(f"The layers from '{chunk[0].name}' to '{chunk[-1].name}' {UNMEASURED}: {error}")
        return sorted(layers, key=lambda layer: (-layer.added_error, layer.depth))

    def _chunks(self) -> Iterator[list[ir.Node]]:
        sizes = {
            value: 4 * math.prod(value.shape.numpy())
            for value in (
                *self._model.graph.inputs,
                *(value for node in self._decisions.layers for value in node.outputs),
            )
            if value.shape is not None and value.shape.is_static()
        }
        largest = max(sizes.values(), default=0)  # Stands in for a size that is not known.
        chunk: list[ir.Node] = []
        held: set[ir.Value] = set()
        for node in self._decisions.layers:
            own = set(filter(self._decisions.holds_floats, (*reads(node), *node.outputs)))
            if chunk and (len(chunk) == CHUNK_LAYERS or sum(sizes.get(v, largest) for v in held | own) > CHUNK_BYTES):
                yield chunk
                chunk, held = [], set()
            chunk.append(node)
            held |= own
        if chunk:
            yield chunk

    def _results(self, node: ir.Node) -> list[str]:
        return [name_of(value) for value in node.outputs if self._decisions.holds_floats(value) and value.name]

    def _sources(self, layers: list[ir.Node]) -> tuple[list[ir.Value], set[str]]:
        """The float tensors to feed these layers, and the nodes that compute their indices and masks from such."""
        fed: dict[ir.Value, None] = {}
        helpers: set[ir.Node] = set()
        pending = list(layers)
        while pending:
            for value in reads(pending.pop()):
                if self._decisions.holds_floats(value):
                    fed[value] = None
                elif (source := value.producer()) is not None and source not in helpers:
                    helpers.add(source)
                    pending.append(source)
        return list(fed), {
            name_of(node) for node in helpers if node not in self._depths and node in self._decisions.masks
        }

    def _measure(self, chunk: list[ir.Node]) -> list[Layer]:
        computing = [node for node in chunk if not edit.is_op(node, *MOVES)]
        sources, masks = self._sources(computing)
        inner = [name_of(value) for value in sources if value.producer() is not None]
        results = [name for node in chunk for name in self._results(node)]

        reference = Probe(self._model)
        reference.show(results, counted=True)
        reference.show([*inner, *held_names(self._decisions.selections)])
        exact = self._inputs | reference.run(self._runner, "fp32", (), [self._inputs])[0]

        def real(name: str, arrays: Arrays) -> Array:
            return reference.real_rows(name, arrays[name], exact)

        def errors(arrays: Arrays) -> dict[str, float]:
            return {name: difference(real(name, arrays), real(name, exact)).relative_error for name in arrays}

        marked = Probe(self._model)
        (held,) = marked.hold(self._decisions.selections, [exact])
        marked.show(results)
        accumulated = errors(marked.run(self._runner, "fp16", self._kept, [self._inputs | held])[0])
        added = errors(self._run_apart(computing, inner, masks, exact)) if computing else {}
        return [
            Layer(
                name_of(node),
                node.op_type,
                self._depths[node],
                "fp16" if self._half_tensors.intersection(names) else "fp32",
                max(added.get(name, 0.0) for name in names),
                max(accumulated[name] for name in names),
                *_range([real(name, exact) for name in names]),
            )
            for node in chunk
            if (names := self._results(node))
        ]

    def _run_apart(self, layers: list[ir.Node], inner: list[str], masks: set[str], exact: Arrays) -> Arrays:
        """What the whole model has in FP16 is rounded here, since TensorRT 8 may run a lone layer in FP32."""
        probe = Probe(self._model)
        feed = self._inputs | probe.hold(self._decisions.selections, [exact])[0]
        for name in inner:
            feed[f"{name}/exact"] = exact[name]
            probe.feed(name, f"{name}/exact", [exact[name]])
        for node in layers:
            for index, value in enumerate(node.inputs):
                if value is None or not self._decisions.holds_floats(value):
                    continue
                name, source = name_of(value), f"{value.name}/rounded"
                if name in self._half_tensors or (node.name, index) in self._half_ports:
                    if source not in feed:
                        feed[source] = rounded(exact[name])
                    probe.feed_port(name_of(node), index, source, feed[source])
        probe.show(name for node in layers for name in self._results(node))
        found = probe.run(self._runner, "fp16", self._kept | masks, [feed])[0]
        for name in self._half_tensors.intersection(found):
            found[name] = rounded(found[name])
        return found


def _range(arrays: list[Array]) -> tuple[float, float, float]:
    largest, overflowing, subnormal = 0.0, 0, 0
    for array in arrays:
        magnitude = np.abs(array[np.isfinite(array)])
        largest = max(largest, float(magnitude.max(initial=0)))
        overflowing += int(np.count_nonzero(magnitude > LARGEST_HALF))
        subnormal += int(np.count_nonzero((magnitude > 0) & (magnitude < _SMALLEST_NORMAL_HALF)))
    size = max(sum(array.size for array in arrays), 1)
    return largest, overflowing / size, subnormal / size
