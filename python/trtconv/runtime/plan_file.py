"""A serialised engine: loading it, and reading its inputs and outputs."""

import re
from typing import Any

import numpy as np

from trtconv.building.backend import Backend
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv.files import kind_of
from trtconv.precisions import PRECISIONS
from trtconv.profiles import spanning
from trtconv.signature import COUNT_SUFFIX, OVERFLOW_SUFFIX, Profile, TensorSpec

_DTYPES = {precision.tensorrt_type: precision.dtype for precision in PRECISIONS.values()}


def require_loadable(plan: bytes | memoryview, name: str) -> None:
    """The refusals that need no TensorRT."""
    kind = kind_of(bytes(plan[:16]))
    if kind == "onnx":
        raise Error(f"{name} looks like an ONNX file, not an engine. Make one with `trtconv build`.")
    if kind == "checkpoint":
        raise Error(f"{name} is a checkpoint or an archive, not a model to run. Start with `trtconv export`.")
    if kind != "engine":
        raise Error(f"{name} is neither an ONNX file nor a TensorRT engine. If it is compressed, unpack it.")
    if not cuda.has_gpu():
        raise Error(
            f"an engine needs a GPU, and {cuda.absence()}. Without one, the model runs on the CPU in PyTorch, or from "
            "its .onnx file, which `run`, `serve` and `inspect` take."
        )


def deserialise(backend: Backend, runtime: Any, plan: bytes | memoryview, name: str) -> Any:
    backend.take_errors()
    with backend.lock:
        engine = runtime.deserialize_cuda_engine(plan)
    if engine is not None:
        return engine
    cause = backend.take_errors()
    if re.search("Creator|plugin creator not found|Cannot find plugin", cause) and "trtconv layer" not in cause:
        raise Error(
            f"{name} needs a plugin that is not loaded. Give its library with --plugin-lib. "
            f"{backend.name} says: {cause}"
        )
    if "HostCodeAllowed" in cause:
        raise Error(
            f"{name} is version-compatible, so it holds a runtime of its own, which would run in this process. If you "
            "trust the file, set TRTCONV_ALLOW_HOST_CODE=1."
        )
    raise Error(
        f"{backend.name} cannot load {name}. An engine must be whole, and runs only on the TensorRT version and the "
        f"kind of GPU that built it, so build it again here. TensorRT says: {cause}"
    )


def read_specs(
    backend: Backend, engine: Any
) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec], list[dict[str, Profile]]]:
    """The inputs, the outputs and the optimization profiles."""
    inputs, outputs = {}, {}
    profiles: list[dict[str, Profile]] = [{} for _ in range(max(engine.num_optimization_profiles, 1))]
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        if engine.get_tensor_format(name) != backend.trt.TensorFormat.LINEAR:
            raise Error(f"the engine's tensor '{name}' is not in linear format. Build it with the default formats.")
        kind = engine.get_tensor_dtype(name).name
        dtype, shape = np.dtype(_DTYPES.get(kind, kind.lower())), tuple(engine.get_tensor_shape(name))
        if engine.get_tensor_mode(name) != backend.trt.TensorIOMode.INPUT:
            outputs[name] = TensorSpec(name, dtype, shape)
        elif engine.is_shape_inference_io(name):
            raise Error(
                f"the values of the engine's input '{name}' decide a shape, which trtconv's runtime does not support."
            )
        elif -1 in shape:
            for index, profile in enumerate(profiles):
                smallest, usual, largest = map(tuple, engine.get_tensor_profile_shape(name, index))
                profile[name] = (smallest, usual, largest)
            inputs[name] = TensorSpec(name, dtype, shape, spanning(profiles)[name])
        else:
            inputs[name] = TensorSpec(name, dtype, shape)
    # TensorRT 8 lists outputs as it computes them, and so a count before its rows.
    order = sorted(outputs, key=lambda name: name.endswith((COUNT_SUFFIX, OVERFLOW_SUFFIX)))
    return inputs, {name: outputs[name] for name in order}, profiles
