"""`measure_capacity`: capacities from sample frames."""

import math

from trtconv import converter
from trtconv.errors import Error, located
from trtconv.files import PathLike
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.rows import capacities
from trtconv.inputs import Sources, read_items
from trtconv.operators.sparse import OPEN
from trtconv.runtime.cpu import CpuModel

MARGIN = 0.25


def measure_capacity(model: PathLike, frames: Sources, margin: float = MARGIN) -> dict[str, int]:
    """For `capacity=`: by layer, the most rows that it gives on these frames, and a share of `margin` more.

    Args:
        frames: The model's inputs, as for `quantize`. They are run on the CPU, one at a time.
    """
    if not 0 <= margin < math.inf:
        raise Error(f"the margin is {margin!r}, but must be a number from 0 up, such as {MARGIN}.")
    graph = converter.load_converted(model)
    nodes.require_portable(graph)
    layers = capacities.sized_layers(graph)
    if not layers:
        return {}
    capacities.change_capacities(graph, dict.fromkeys(layers, OPEN))
    graph.graph.outputs[:] = []
    for node in layers:
        graph.graph.outputs.append(edit.Emitter(graph.graph)("Identity", node.outputs[1]))
        graph.graph.outputs[-1].name, graph.graph.outputs[-1].shape = node.name, node.outputs[1].shape
    canonicalize.make_names_unique(graph)
    runner, most = CpuModel(graph), dict[str, int]()
    for frame in read_items(frames, list(runner.inputs), others=False, what="frames"):
        with located(frame.name):
            counts = runner(frame.arrays)
        for name, count in counts.items():
            most[name] = max(most.get(name, 1), math.ceil(round(count.item() * (1 + margin), 6)))
    return most
