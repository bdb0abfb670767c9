"""`Engine`: a TensorRT engine as a function of named arrays."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from cuda.bindings import driver

from trtconv import limits, state
from trtconv.building.backend import get_backend
from trtconv.device import cuda
from trtconv.device.device_array import DeviceView, device_view
from trtconv.errors import Error, quoted
from trtconv.files import PathLike, read_bytes
from trtconv.profiles import require_profile
from trtconv.runtime import plan_file, rows
from trtconv.runtime.device_sequence import DeviceSequence
from trtconv.runtime.execution_context import Allocate, ExecutionContext, Given
from trtconv.runtime.pool import ContextPool
from trtconv.signature import Profile, Sizes, TensorSpec, join_inputs


class Engine:
    """Loads an engine with our plugins, in the CUDA context that is current. Any number of threads may call it.

    Args:
        source: An engine file, or its bytes.
        plugin_libs: Other people's plugin libraries that the engine needs.
        contexts: The most execution contexts to make. Each serves one call at a time, and keeps the CUDA graphs of
            the shapes that it ran last.
        cuda_graphs: Whether to replay repeated calls from CUDA graphs.

    Attributes:
        inputs, outputs: By name, each tensor's `dtype`, its `shape` with -1 on dynamic axes, and its `profile`.
        profiles: The optimization profiles, each with the (smallest, usual, largest) shapes of the dynamic inputs. A
            call takes the nearest one that holds its shapes. An input's own `profile` spans them all.
        limits: The conditions on the inputs' sizes that the export recorded. A call outside them is an Error.
        state: The pairs of an `input` and an `output` that a `sequence` carries from frame to frame.
    """

    def __init__(
        self,
        source: PathLike | bytes | memoryview,
        *,
        plugin_libs: Iterable[PathLike] = (),
        contexts: int = 4,
        cuda_graphs: bool = True,
    ) -> None:
        plan, name = (
            (source, "the engine") if isinstance(source, bytes | memoryview) else (read_bytes(source), str(source))
        )
        if contexts < 1:
            raise Error(f"an engine needs at least one context, not {contexts}.")
        plan_file.require_loadable(plan, name)
        backend = get_backend(plugin_libs)
        self._context = context = cuda.Context.current()
        with context:
            runtime = backend.runtime()
            self._engine = engine = plan_file.deserialise(backend, runtime, plan, name)
            self.inputs, self.outputs, self.profiles = inputs, outputs, profiles = plan_file.read_specs(backend, engine)
            self.limits = limits.of_engine(engine.name)
            # In TensorRT 8 a profile serves one context, so each context needs an engine of its own.
            spare_plan = plan if backend.is_8 and any(spec.profile for spec in inputs.values()) else None

            def make_context(first: bool) -> ExecutionContext:
                own = (
                    engine if first or spare_plan is None else plan_file.deserialise(backend, runtime, spare_plan, name)
                )
                return ExecutionContext(backend, context, own, inputs, outputs, profiles, cuda_graphs)

            self._pool = ContextPool(make_context, contexts)
        self.state = state.find(inputs, outputs, self.limits)
        self._has_counts = rows.has_counts(outputs)
        self._check_shapes = functools.lru_cache(256)(functools.partial(_check_shapes, inputs, profiles, self.limits))

    def __call__(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Any = None,
        outputs: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> dict[str, Any]:
        """Runs the engine on inputs given as keywords or in a dict, and gives its outputs by name.

        NumPy arrays in give NumPy arrays out. If an input has `__cuda_array_interface__`, it is used in place and the
        outputs stay on the device. Sparse outputs are cut to their real rows, and an overflow is an Error. That
        takes a wait, so it is left to the caller who gives `outputs`.

        Args:
            stream: The CUDA stream to run on. With outputs on the device, the call then returns without waiting.
            outputs: Arrays on the device to write outputs into.
        """
        if named or type(inputs) is not dict or inputs.keys() != self.inputs.keys():
            inputs = join_inputs(inputs, named, self.inputs)
        return self.submit(inputs, stream, outputs)

    def sequence(self) -> DeviceSequence:
        """For one stream of frames, whose state it keeps on the device. Any number of them may share the engine."""
        return DeviceSequence(self, self._context)

    def submit(
        self,
        inputs: Mapping[str, Any],
        stream: Any,
        outputs: Mapping[str, Any] | None = None,
        allocate: Allocate | None = None,
        placed: Mapping[str, DeviceView] = MappingProxyType({}),
    ) -> dict[str, Any]:
        """A call for trtconv's own callers, whose inputs have the right names.

        The `placed` inputs and outputs are a sequence's. They are not returned, and do not move the others.
        """
        given: list[Given] = []
        on_device = bool(outputs or allocate)
        for name, spec in self.inputs.items():
            if name in placed:
                given.append(placed[name])
                continue
            view = device_view(spec, inputs[name])
            on_device = on_device or view is not None
            given.append(spec.accept(inputs[name]) if view is None else view)
        shapes = tuple([item.shape for item in given])
        self._check_shapes(shapes)
        targets = self._output_views(outputs) if outputs else {}
        for each in self.state if placed else ():
            targets[each.output] = placed[each.output]
        handle = None if stream is None else cuda.stream_handle(stream)
        with self._context:
            execution = self._pool.take(shapes)
            try:
                results = execution.run(given, shapes, targets, handle, on_device, allocate)
            finally:
                self._pool.give_back(execution)
        if outputs:
            return {
                name: outputs[name] if name in outputs else results[name] for name in self.outputs if name not in placed
            }
        return rows.trim_rows(results) if self._has_counts else results

    def _output_views(self, outputs: Mapping[str, Any]) -> dict[str, DeviceView]:
        views = {}
        for name, value in outputs.items():
            if name not in self.outputs:
                raise Error(f"the engine has no output '{name}'. It has {quoted(self.outputs)}.")
            view = device_view(self.outputs[name], value)
            if view is None:
                raise Error(f"the array for the output '{name}' must be on the device.")
            views[name] = view
        return views

    def healthy(self) -> bool:
        """False after a CUDA error that spoils the context, from which only a new process recovers."""
        with self._context:
            return driver.cuStreamQuery(cuda.LEGACY_STREAM)[0] in (
                driver.CUresult.CUDA_SUCCESS,
                driver.CUresult.CUDA_ERROR_NOT_READY,
            )


def _check_shapes(
    inputs: Mapping[str, TensorSpec],
    profiles: Sequence[Mapping[str, Profile]],
    known: Iterable[limits.Limit],
    shapes: tuple[Sizes, ...],
) -> None:
    named = dict(zip(inputs, shapes, strict=True))
    for name, shape in named.items():
        inputs[name].check_shape(shape)
    if len(profiles) > 1:
        require_profile(profiles, named)
    limits.check(known, named)
