"""Timing an engine."""

import copy
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver

from trtconv import native
from trtconv.arrays import Array
from trtconv.building.backend import get_backend
from trtconv.device import cuda
from trtconv.device.device_array import DeviceArray, upload
from trtconv.errors import Error, quoted
from trtconv.inputs import Item, Sources, read_items
from trtconv.runtime import layers
from trtconv.runtime.engine import Engine
from trtconv.runtime.loading import Runnable
from trtconv.runtime.pool import ContextPool
from trtconv.runtime.sequence import frame_specs
from trtconv.runtime.unrolling import carried, unrolled
from trtconv.signature import COUNT_SUFFIX, OVERFLOW_SUFFIX, Sizes, TensorSpec, check_names

FORMAT_VERSION = 1
WARM_UP_CALLS = 5


def made_up_inputs(specs: Mapping[str, TensorSpec], shapes: Mapping[str, Sizes]) -> dict[str, Array]:
    if "" in shapes and len(specs) == 1:
        shapes = dict.fromkeys(specs, shapes[""])
    if unknown := shapes.keys() - specs.keys():
        raise Error(f"shapes are given for {quoted(unknown)}, but the inputs are {quoted(specs)}.")
    generator, arrays = np.random.default_rng(0), {}
    for name, spec in specs.items():
        shape = shapes.get(name, spec.profile[1] if spec.profile else spec.shape or ())
        spec.check_shape(shape)
        arrays[name] = (
            generator.standard_normal(shape).astype(spec.dtype)
            if spec.dtype.kind == "f"
            else np.zeros(shape, spec.dtype)
        )
    return arrays


def input_to_time(model: Runnable, sources: Sources | None, shapes: Mapping[str, Sizes], sequence: bool) -> Item:
    """The first of the inputs. A state of zeros may be quicker than a later one, so some frames go before."""
    specs = frame_specs(model)[0]
    if sources is None:
        item = Item("random inputs", made_up_inputs(specs, shapes))
    else:
        item = next(read_items(sources, list(specs)))
    if sequence and sources is not None:
        return deque(unrolled(model, [item]), maxlen=1)[0]
    if not model.state:
        return item
    *_, last = carried(model, [item] * (WARM_UP_CALLS + 1))
    return last._replace(name=f"{item.name}, with the state after {WARM_UP_CALLS} such frames")


def to_device(engine: Engine, arrays: Mapping[str, Array]) -> dict[str, DeviceArray]:
    check_names(arrays, engine.inputs)
    return {name: upload(spec.accept(arrays[name])) for name, spec in engine.inputs.items()}


def benchmark(engine: Engine, arrays: Mapping[str, Array], seconds: float) -> dict[str, Any]:
    on_device = to_device(engine, arrays)
    return {
        "format": "trtconv.bench",
        "version": FORMAT_VERSION,
        "gpu": cuda.Context.current().describe()[0],
        "tensorrt": get_backend().name,
        "shapes": {name: list(array.shape) for name, array in on_device.items()},
        "on_device": _summary(device_milliseconds(engine, on_device, seconds)),
        "with_copies": _summary(wall_milliseconds(lambda: engine(arrays), seconds)),
        "context_bytes": _context_bytes(engine._engine),
        **_by_layer(engine, on_device),
    }


def _context_bytes(engine: Any) -> int:
    """Its activations and workspace. TensorRT 10.1 renamed the property."""
    return int(engine.device_memory_size_v2 if hasattr(engine, "device_memory_size_v2") else engine.device_memory_size)


def _summary(milliseconds: list[float]) -> dict[str, float]:
    percentiles = {f"p{share}_ms": float(np.percentile(milliseconds, share)) for share in (50, 90, 99)}
    return percentiles | {"calls_per_second": 1000 / float(np.mean(milliseconds)), "calls": len(milliseconds)}


def wall_milliseconds(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) <= WARM_UP_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return times[WARM_UP_CALLS:]


def device_milliseconds(engine: Engine, inputs: Mapping[str, DeviceArray], seconds: float) -> list[float]:
    """The time between events on the stream, with calls queued back to back."""
    context, owner = cuda.Context.current(), lambda: None
    times: list[float] = []
    with context:
        stream = cuda.new_stream(context, owner, blocking=True)
        events = [cuda.new_event(context, owner, timing=True) for _ in range(21)]
        outputs = engine(inputs, stream=stream)
        # With arrays of ours for the counts, no call waits to trim the rows.
        outputs = {name: array for name, array in outputs.items() if name.endswith((COUNT_SUFFIX, OVERFLOW_SUFFIX))}
        for _ in range(WARM_UP_CALLS):
            engine(inputs, stream=stream, outputs=outputs)
        end = time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            for event in events:
                engine(inputs, stream=stream, outputs=outputs)
                cuda.check(driver.cuEventRecord(event, stream))
            cuda.check(driver.cuStreamSynchronize(stream))
            times += [cuda.check(driver.cuEventElapsedTime(*pair)) for pair in itertools.pairwise(events)]
    return times


def _by_layer(engine: Engine, inputs: Mapping[str, DeviceArray]) -> dict[str, Any]:
    times: dict[str, list[float]] = defaultdict(list)

    def report_layer_time(_: Any, name: str, milliseconds: float) -> None:
        times[name].append(milliseconds)

    profiler = type("Profiler", (get_backend().trt.IProfiler,), {"report_layer_time": report_layer_time})()
    profiled = copy.copy(engine)  # A context keeps its profiler for good, so it gets one of its own.
    with cuda.Context.current():
        execution = engine._pool.make(False)
    execution.execution.profiler, execution.graphs.enabled = profiler, False
    profiled._pool = ContextPool(lambda _: execution, 1)
    for _ in range(4 * WARM_UP_CALLS):
        profiled(inputs)
    medians = {name: float(np.median(values)) for name, values in times.items()}
    with cuda.Context.current():
        timed = layers.with_kinds(medians, layers.layers_of(get_backend(), engine._engine))
    with native.watching_choices() as choices:
        profiled(inputs)
    return {"layers": timed, "shares": layers.shares(timed), "kernels": kernels_by_layer(choices)}


def kernels_by_layer(choices: Iterable[native.Choice]) -> dict[str, list[str]]:
    """Each layer's kernels, with their tiles in brackets. A group's layer may have several."""
    kernels: dict[str, list[str]] = defaultdict(list)
    for layer, kind, chosen, _ in choices:
        if kind == "kernel":
            kernels[layer].append(chosen)
        elif not kernels[layer][-1].endswith(")"):  # A kernel that runs in chunks shows its first one's.
            kernels[layer][-1] += f" ({chosen})"
    return {layer: list(dict.fromkeys(names)) for layer, names in kernels.items()}
