"""Ends a graph at chosen tensors."""

from collections.abc import Sequence

import onnx_ir as ir

from trtconv.errors import Error, quoted
from trtconv.graph import canonicalize


def cut_at(model: ir.Model, names: Sequence[str]) -> None:
    """A name is a tensor's, or a layer's for all of its outputs. Inputs that are no longer needed go too."""
    graph = model.graph
    known = {node.name: list(node.outputs) for node in graph} | {
        value.name: [value] for node in graph for value in node.outputs
    }
    if unknown := [name for name in names if name not in known]:
        raise Error(f"the model has no tensor or layer {quoted(unknown)}. `trtconv inspect --layers` lists the layers.")
    graph.outputs[:] = list(dict.fromkeys(value for name in names for value in known[name]))
    canonicalize.finish(model)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
