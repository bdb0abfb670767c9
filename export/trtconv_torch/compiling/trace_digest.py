"""All that a trace gives to its translation: the operators, the weights, the outputs and the limits on the sizes."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from trtconv_torch.exporting import branches
from trtconv_torch.exporting.capture import Trace
from trtconv_torch.internals import tracing

# The packages whose versions are in the key. Any other's operator is only a name here, with code that may change.
_KNOWN = {"aten", "prims", "higher_order", "torchvision", "trtconv", "trtconv_markers"}
_KNOWN_FUNCTIONS = {"_operator", "builtins", "math", "torch"}
_LITERALS = (
    type(None),
    type(...),
    int,
    float,
    complex,
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


class _Opaque(Exception):
    """The trace holds something that its text does not determine."""


def digest_of_trace(trace: Trace) -> str | None:
    """Without the places in the code. None if the trace alone does not tell what its translation will be."""
    digest = hashlib.sha256()
    try:
        for part in _parts(trace):
            digest.update(hashlib.sha256(part if isinstance(part, memoryview) else repr(part).encode()).digest())
    except _Opaque:
        return None
    return digest.hexdigest()


def _parts(trace: Trace) -> Iterator[object]:
    program = trace.program
    yield trace.shapes, trace.outputs, sorted(repr(guard.limit.condition) for guard in trace.guards())
    yield sorted((str(size), str(ends)) for size, ends in program.range_constraints.items())
    yield program.graph_signature.input_specs, program.graph_signature.output_specs
    for name, tensor in {**program.state_dict, **program.constants}.items():
        if (
            not isinstance(tensor, Tensor)
            or tracing.is_fake(tensor)
            or tensor.is_quantized
            or tensor.layout != torch.strided
        ):
            raise _Opaque
        values = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        yield name, tensor.dtype, tensor.shape
        yield values.view(-1).view(torch.uint8).numpy().data
    graphs = dict(program.graph_module.named_modules())
    for name, module in graphs.items():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.op == "get_attr" and not isinstance(
                graphs.get(f"{name}.{node.target}".lstrip(".")), fx.GraphModule
            ):
                raise _Opaque
            yield name, node.name, _target(node), fx.node.map_aggregate((node.args, node.kwargs), _argument)
            layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            yield branches.shapes(node.meta.get("val"), lambda size: size), layers, node.meta.get("custom")


def _target(node: fx.Node) -> object:
    target: Any = node.target
    if node.op in ("placeholder", "get_attr", "output"):
        return node.op, target
    if getattr(target, "namespace", None) in _KNOWN:
        return target.namespace, str(target)
    if not hasattr(target, "namespace") and getattr(target, "__module__", None) in _KNOWN_FUNCTIONS:
        return target.__module__, target.__name__
    raise _Opaque


def _argument(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return [value.name]
    if isinstance(value, _LITERALS):
        return value
    if isinstance(value, tracing.Symbolic) or getattr(value, "namespace", None) in _KNOWN:
        return {"named": str(value)}
    raise _Opaque
