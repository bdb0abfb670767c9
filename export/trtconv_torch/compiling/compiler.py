"""`compile`."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from trtconv.arrays import on_host
from trtconv.builder import Checking, build
from trtconv.building.backend import get_backend
from trtconv.cache import Entry
from trtconv.checking.engine_check import EngineCheck
from trtconv.checking.mismatch import Kind, mismatch
from trtconv.checking.references import References
from trtconv.converter import with_profiles
from trtconv.defaults import TOLERANCE, WIDER_TOLERANCES
from trtconv.device import cuda
from trtconv.errors import Error, quoted
from trtconv.graph.pipeline import Settings
from trtconv.onnx_files.model_file import load_model
from trtconv.profiles import Ranges
from trtconv.runtime.engine import Engine
from trtconv.scratch import scratch_folder
from trtconv.signature import Profile
from trtconv_torch.compiling.cache_key import graph_key, trace_key
from trtconv_torch.compiling.module import CompiledModel
from trtconv_torch.compiling.ports import Ports
from trtconv_torch.compiling.structure import Arguments, Maker, maker_of
from trtconv_torch.compiling.trace_digest import digest_of_trace
from trtconv_torch.exporting import capture, eager, exporter
from trtconv_torch.internals.dispatch import pytree

_MOST_BYTES, _MOST_BYTES_OF_RECORDS = 2**33, 2**22
_BUILD_OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(build).parameters.items()
    if parameter.kind == parameter.KEYWORD_ONLY and name not in ("inputs", "expected")
}


def compile(
    model: nn.Module | Callable[..., Any],
    args: Any,
    precision: str = "fp32",
    dynamic_shapes: Any = None,
    shapes: Ranges | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    follow_example: bool = False,
    numpy_inputs: Collection[str] = (),
    cache: bool = True,
    **options: Any,
) -> CompiledModel:
    """Exports the model, builds its engine and checks it, and gives a module that is called as the model is.

    Args:
        model, args, dynamic_shapes, kwargs, follow_example, numpy_inputs: As in `export`.
        precision, shapes: As in `trtconv.build`.
        cache: Whether to keep the engine in the user's cache folder, and to look for it there.
        options: Other keywords of `trtconv.build`, such as `keep_fp32`, `capacity`, `workspace` or `check`.
    """
    if unknown := options.keys() - _BUILD_OPTIONS.keys():
        raise Error(f"compile has no option {quoted(sorted(unknown))}. From `build` it has {quoted(_BUILD_OPTIONS)}.")
    options = _BUILD_OPTIONS | options | {"precision": precision or "fp32", "shapes": shapes}
    Settings(options["precision"], conv3d=options["conv3d"], fp16_io=options["fp16_io"])  # Refuses before the export.
    libraries = options["plugin_libs"]
    options["plugin_libs"] = [libraries] if isinstance(libraries, str | Path) else list(libraries)
    args, kwargs = exporter.example_call(args, kwargs)
    tracing = {
        "kwargs": kwargs,
        "follow_example": follow_example,
        "numpy_inputs": numpy_inputs,
        "check": options["check"],
    }
    job = _Job(model, args, dynamic_shapes, tracing, options, _device_of((args, kwargs)))
    with job.context():
        record, traces = job.look_up() if cache else (None, None)
        compiled = traces and record and job.from_record(record, traces)
        return compiled or job.through_export(cache, record, traces)


@dataclass(frozen=True)
class _Job:
    """`tracing` has keywords of `export`, and `options` those of `build`."""

    model: Any
    args: Any
    dynamic_shapes: Any
    tracing: Mapping[str, Any]
    options: Mapping[str, Any]
    device: torch.device | None

    def context(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.device is None else cuda.Context.primary(self.device.index)

    def look_up(self) -> tuple[Entry, capture.Tracer] | tuple[None, None]:
        """Traces the model. The entry is that of the record which leads from these traces to an engine."""
        backend = get_backend(self.options["plugin_libs"])
        try:
            tracer, phases, digests = exporter.trace(
                self.model, self.args, self.dynamic_shapes, digest_of_trace, **self.tracing
            )
        except Error:  # The export explains it, or finds another way.
            return None, None
        if None in digests:
            return None, None
        return Entry.of(
            "traces", trace_key(tracer, phases, digests, self._deciding(), backend), _MOST_BYTES_OF_RECORDS
        ), tracer

    def from_record(self, record: Entry, tracer: capture.Tracer) -> CompiledModel | None:
        if not (content := record.read()):
            return None
        ports, name = Ports.read(content)
        if not (plan := Entry.named("engines", name, _MOST_BYTES).read()):
            return None
        compiled = self._module(tracer, plan, ports, cached=True)
        is_tried = self.options["check"] and cuda.has_gpu()
        return None if is_tried and not _fits_example(compiled, ports, tracer, self.options["precision"]) else compiled

    def through_export(self, cache: bool, record: Entry | None, earlier: capture.Tracer | None) -> CompiledModel:
        options, backend = self.options, get_backend(self.options["plugin_libs"])
        with scratch_folder() as folder:
            path = folder / "model.onnx"
            tracer = exporter.export(
                self.model, self.args, path, self.dynamic_shapes, progress=False, **self.tracing
            )._tracer
            self._structure(tracer)  # Its refusals come before the build.
            graph = load_model(path)
            profiles = with_profiles(Settings(), graph, options["shapes"]).each_profile
            entry = Entry.of("engines", graph_key(graph, self._deciding() | {"shapes": profiles}, backend), _MOST_BYTES)
            stored = entry.read() if cache else b""
            if plan := stored:
                with _naming_files_in(folder):
                    self._check_again(plan, path, graph, profiles)
            else:
                with _naming_files_in(folder):
                    report = build(path, folder / "model.engine", **options)
                plan = (folder / "model.engine").read_bytes()
                if options["check"] and cuda.has_gpu() and not report.checked:  # A hit would pass for a checked one.
                    warnings.warn(
                        "the engine was not checked, or cached. Give an example within shapes=.", stacklevel=3
                    )
                    cache = False
                elif cache:
                    entry.write(plan)
        ports = Ports.of(graph, profiles, len(tracer.model.last_call.returned))
        if cache and record and earlier and earlier.traced == tracer.traced:  # The export needed no further trace.
            record.write(ports.with_engine(entry.path.stem))
        return self._module(tracer, plan, ports, cached=bool(stored))

    def _check_again(self, plan: bytes, path: Path, graph: ir.Model, profiles: Sequence[Mapping[str, Profile]]) -> None:
        """As `build` does, since the example may be another than the one that it saw."""

        def in_fp32() -> Engine:
            raise Error("none is built for an engine from the cache. With cache=False it is.")

        found = Checking(self.options["check"]).references(path, graph, profiles)
        if isinstance(found, References):
            load = functools.partial(Engine, plan, plugin_libs=self.options["plugin_libs"], contexts=1)
            EngineCheck(path, self.options["precision"], found).run(load, in_fp32)

    def _deciding(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in ("progress", "timing_cache")}

    def _structure(self, tracer: capture.Tracer) -> tuple[Arguments, Maker]:
        flat = tracer.model
        if written := flat.last_call.written:
            raise Error(
                f"the model writes to its argument {quoted(place[0] for place in written)}, which a compiled "
                "model never does. Let it work on a clone, and return that."
            )
        arguments = Arguments(flat.signature, self.args, self.tracing["kwargs"], self.tracing["numpy_inputs"])
        return arguments, maker_of(flat.last_run.result)

    def _module(self, tracer: capture.Tracer, plan: bytes, ports: Ports, cached: bool) -> CompiledModel:
        context, libraries = self.context(), self.options["plugin_libs"]

        def load() -> Engine:  # It does not keep the model alive.
            with context:
                return Engine(plan, plugin_libs=libraries)

        compiled = CompiledModel(load, *self._structure(tracer), ports, self.device, cached)
        if cuda.has_gpu():
            compiled.start()
        return compiled


def _fits_example(compiled: CompiledModel, ports: Ports, tracer: capture.Tracer, precision: str) -> bool:
    """The engine was made for another example, whose values may have been in other ranges. A doubt costs an export."""
    flat, tolerance = tracer.model, WIDER_TOLERANCES.get(precision, TOLERANCE)
    try:
        got = compiled.run(list(flat.examples))
    except Error:
        return False
    compiled.reset()
    with torch.inference_mode(False), torch.no_grad(), capture.quiet(), eager.running(flat, tracer.wrap):
        want = eager.run(flat, flat.examples)
    kinds = [Kind[name] for name in ports.outputs.values()]
    return all(
        mismatch(on_host(a), on_host(b), kind, tolerance).size <= max(kind.value, tolerance)
        for a, b, kind in zip(got, want, kinds, strict=False)
    )


def _device_of(example: Any) -> torch.device | None:
    """The example's GPU, or the current one. None for a PyTorch without CUDA."""
    if not torch.cuda.is_available():
        return None
    tensors = (getattr(leaf, "features", leaf) for leaf in pytree.tree_leaves(example))
    devices = (x.device for x in tensors if isinstance(x, Tensor) and x.is_cuda)
    return next(devices, torch.device("cuda", torch.cuda.current_device()))


@contextlib.contextmanager
def _naming_files_in(folder: Path) -> Iterator[None]:
    """A message of the build may suggest a command, whose files will be gone by then."""

    def reworded(message: object) -> str:
        cure = "\n`trtconv_torch.export(model, args, 'model.onnx')` writes these files."
        return str(message).replace(f"{folder}/", "") + cure * (f"{folder}/" in str(message))

    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    except Error as error:
        raise Error(reworded(error)) from None
    for each in caught:
        warnings.warn(reworded(each.message), each.category, stacklevel=5)
