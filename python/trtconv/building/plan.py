"""Runs TensorRT's builder on a prepared model."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

import trtconv
from trtconv import limits
from trtconv.building import network as networks
from trtconv.building.backend import Backend
from trtconv.building.builder_settings import DEFAULTS, BuilderSettings
from trtconv.building.progress import BuildLog, interruptible, make_monitor, progress_bar
from trtconv.building.timing_cache import keeping_timings
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv.files import PathLike
from trtconv.graph import nodes
from trtconv.graph.int8.pairs import is_quantised
from trtconv.precisions import INT8, float_precision
from trtconv.scratch import scratch_folder
from trtconv.signature import Profile


def build_plan(
    backend: Backend,
    model: ir.Model,
    profiles: Sequence[Mapping[str, Profile]],
    timing_cache: PathLike | None = None,
    progress: bool = False,
    adjust: Callable[[Any], None] = lambda _: None,
    settings: BuilderSettings = DEFAULTS,
) -> memoryview:
    """The serialised engine. `adjust` may change the network before it is built."""
    backend.require_builder()
    settings.require_for(model)
    cancelled = threading.Event()
    context = cuda.Context.current() if cuda.has_gpu() else contextlib.nullcontext()

    def build(builder: Any) -> memoryview:
        network, _parser = networks.parse(backend, builder, model)
        if found := limits.of_model(model):
            network.name = limits.network_name(found)
        adjust(network)
        config = builder.create_builder_config()
        _set_precision(backend, config, network, model)
        settings.apply(backend, config)
        for profile in profiles:
            _add_profile(builder, config, profile)
        config.profiling_verbosity = backend.trt.ProfilingVerbosity.DETAILED
        if backend.is_8:
            _drop_missing_libraries(backend, config)
        else:
            config.progress_monitor = _monitor = make_monitor(backend.trt, bar, cancelled)
        with contextlib.ExitStack() as stack:
            if not backend.is_rtx:  # TensorRT-RTX times nothing while it builds.
                key = (backend.name, cuda.Context.current().describe(), trtconv.__version__, config.flags, settings)
                stack.enter_context(keeping_timings(backend, config, timing_cache, key))
            if (plan := builder.build_serialized_network(network, config)) is None:
                cure = " A larger --workspace may help." * (settings.workspace is not None)
                raise Error(f"{backend.name} could not build the engine: {backend.take_errors()}{cure}")
        return memoryview(plan)

    def work() -> memoryview:
        with context, backend.log.building(log.hear):
            return backend.with_builder(build)

    # The parser's scratch folder is made in the build's thread, and only one in this thread handles SIGTERM.
    with progress_bar(progress) as bar, scratch_folder():
        log = BuildLog(bar, f"Building with {backend.name}", progress)
        plan = interruptible(work, cancelled)
    if progress:
        print(log.memory(plan.nbytes), file=sys.stderr)
    return plan


def _set_precision(backend: Backend, config: Any, network: Any, model: ir.Model) -> None:
    precision, flags = nodes.precision_of(model) or "fp32", backend.trt.BuilderFlag
    if precision != "tf32" and hasattr(flags, "TF32"):
        config.clear_flag(flags.TF32)
    if not backend.is_8:
        return
    if is_quantised(model):
        config.set_flag(flags.INT8)
    if float_precision(precision) == "fp16":
        config.set_flag(flags.FP16)
        if not is_quantised(model):
            config.set_flag(flags.OBEY_PRECISION_CONSTRAINTS)
            networks.pin_fp32_layers(backend, network, model)
        elif precision == INT8:
            config.set_flag(flags.PREFER_PRECISION_CONSTRAINTS)
            networks.pin_fp32_layers(backend, network, model, marked=True)


def _add_profile(builder: Any, config: Any, profiles: Mapping[str, Profile]) -> None:
    profile = builder.create_optimization_profile()  # Shapes that depend on the data need one even if it is empty.
    for name, shapes in profiles.items():
        profile.set_shape(name, *shapes)
    config.add_optimization_profile(profile)


def _drop_missing_libraries(backend: Backend, config: Any) -> None:
    """TensorRT 8 ends the process if it cannot load the library of a tactic source."""

    def loads(*names: str) -> bool:
        for name in names:
            with contextlib.suppress(OSError):
                return bool(ctypes.CDLL(name))
        return False

    sources, kinds = config.get_tactic_sources(), backend.trt.TacticSource
    toolkits = (11,) if backend.trt.__version__.startswith("8.5") else (11, 12)
    if not loads(*(f"libcublasLt.so.{toolkit}" for toolkit in toolkits)):
        sources &= ~(1 << int(kinds.CUBLAS) | 1 << int(kinds.CUBLAS_LT))
    if not loads("libcudnn.so.8"):
        sources &= ~(1 << int(kinds.CUDNN))
    config.set_tactic_sources(sources)
