"""All that an engine depends on. The model enters as its trace or as its graph, so no change to it is overlooked."""

import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import sympy
import torch

import trtconv
from trtconv import limits, native
from trtconv.building.backend import Backend
from trtconv.device import cuda
from trtconv.files import digest_of
from trtconv_torch.exporting.capture import Tracer
from trtconv_torch.exporting.state import carrying
from trtconv_torch.exporting.state.phases import Phases

_CHOOSING_KERNELS = ("TRTCONV_PORTABLE", "TRTCONV_SHARED_KIB")


def graph_key(model: ir.Model, settings: Mapping[str, Any], backend: Backend) -> tuple[object, ...]:
    """`settings` are arguments of `trtconv.build`."""
    graph = hashlib.sha256()
    for part in _parts(model):
        graph.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return graph.hexdigest(), *_of_the_build(settings, backend)


def trace_key(
    tracer: Tracer, phases: Phases | None, digests: Sequence[str | None], settings: Mapping[str, Any], backend: Backend
) -> tuple[object, ...]:
    """It is known long before the graph is, and so it also covers what would translate the traces."""
    frames = phases and (carrying.ports_of(phases), phases.again)
    translators = (
        [package.__version__ for package in (torch, onnx, ir, onnxscript, sympy)],
        _sources(Path(__file__).parents[1]),
    )
    return digests, list(tracer.names), list(tracer.axes), frames, translators, *_of_the_build(settings, backend)


def _of_the_build(settings: Mapping[str, Any], backend: Backend) -> tuple[object, ...]:
    options = dict(settings) | {"plugin_libs": digest_of(map(Path, settings["plugin_libs"]))}
    gpu = cuda.Context.current().describe() if cuda.has_gpu() else None
    return (
        json.dumps(options, sort_keys=True, default=_plain),
        gpu,
        backend.name,
        _libraries(backend.adapter),
        _sources(Path(trtconv.__file__).parent),
        [os.environ.get(name) for name in _CHOOSING_KERNELS],
    )


def _parts(model: ir.Model) -> Iterator[object]:
    """Without what only says where the code stood: stack traces, and the lines that made the shape limits."""
    yield sorted(model.opset_imports.items()), [limit.condition for limit in limits.of_model(model)]
    yield _marks(model.metadata_props)
    for graph in model.graphs():
        for ports in (graph.inputs, graph.outputs):
            yield [(value.name, value.type, str(value.shape)) for value in ports]
        for name, value in graph.initializers.items():
            if (tensor := value.const_value) is not None:
                yield from ((name, tensor.dtype, str(tensor.shape)), tensor.tobytes())
        for node in graph:
            yield (
                node.name,
                node.op_identifier(),
                _names(node.inputs),
                _names(node.outputs),
                _marks(node.metadata_props),
            )
            for name, attribute in sorted(node.attributes.items()):
                is_graph = attribute.type == ir.AttributeType.GRAPH  # Its turn comes.
                yield name if is_graph else ir.to_proto(attribute).SerializeToString()


def _names(values: Iterable[ir.Value | None]) -> list[str | None]:
    return [value.name if value is not None else None for value in values]


def _marks(metadata: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted((key, text) for key, text in metadata.items() if key.startswith("trtconv.") and key != limits.KEY)


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return sorted(value) if isinstance(value, Set) else list(value) if isinstance(value, Iterable) else repr(value)


@functools.cache
def _libraries(adapter: str) -> str:
    """Like our sources, they may change under one version number."""
    return digest_of(map(native.library_path, ("trtconv", adapter)))


@functools.cache
def _sources(package: Path) -> str:
    return digest_of(sorted(package.rglob("*.py")))
