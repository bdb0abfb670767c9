"""Builds and runs an engine with TensorRT's own calls, as trtexec or a C++ program would."""

from pathlib import Path

import numpy as np
from cuda.bindings import driver

from trtconv.building.backend import get_backend
from trtconv.building.plan import _drop_missing_libraries
from trtconv.device import cuda
from trtconv.device.device_array import upload


class Refused(Exception):
    """With what TensorRT logged."""


def build(path, shapes=(), timing_cache=None, layer_precisions=""):
    """Of a file from `convert --precision`. The backend only finds TensorRT, and loads the plugin library."""
    backend = get_backend()
    trt, builder = backend.trt, backend.trt.Builder(backend.logger)
    flags = trt.NetworkDefinitionCreationFlag
    network = builder.create_network(1 << int(flags.EXPLICIT_BATCH if backend.is_8 else flags.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, backend.logger), builder.create_builder_config()
    assert parser.parse(Path(path).read_bytes()), backend.take_errors()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if backend.is_8:
        _drop_missing_libraries(backend, config)
        if b'"precision": "fp16"' in Path(path).read_bytes():
            config.set_flag(trt.BuilderFlag.FP16)
    if layer_precisions:  # As trtexec's option of that name. Its wildcard passes over layers of integers and booleans.
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
        named = dict(item.rsplit(":", 1) for item in layer_precisions.split(","))
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.name in named or layer.get_output(0).dtype in (trt.float32, trt.float16):
                layer.precision = trt.float16 if named.get(layer.name, named["*"]) == "fp16" else trt.float32
    if timing_cache:
        cache = config.create_timing_cache(Path(timing_cache).read_bytes())
        config.set_timing_cache(cache, False)
    profile = builder.create_optimization_profile()
    for name, three in dict(shapes).items():
        profile.set_shape(name, *three)
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    assert plan is not None, backend.take_errors()
    return bytes(plan)


def run(plan, inputs):
    """Every output as it leaves the engine, in memory that held other values before."""
    backend = get_backend()
    with cuda.Context.current():
        runtime = backend.runtime()
        engine = runtime.deserialize_cuda_engine(plan)
        context, arrays = engine.create_execution_context(), {name: upload(x) for name, x in inputs.items()}
        backend.take_errors()
        fits = all(context.set_input_shape(name, x.shape) for name, x in inputs.items())
        for name in {*map(engine.get_tensor_name, range(engine.num_io_tensors))} - inputs.keys():
            if not fits or (shape := context.get_tensor_shape(name)).__len__() < 0:
                raise Refused(backend.take_errors())
            kind = engine.get_tensor_dtype(name).name.lower().replace("float", "float32")
            arrays[name] = upload(np.full(tuple(shape), 77, kind))
        for name, array in arrays.items():
            context.set_tensor_address(name, array.__cuda_array_interface__["data"][0])
        if not context.execute_async_v3(0):
            raise Refused(backend.take_errors())
        cuda.check(driver.cuCtxSynchronize())
        return {name: array.numpy() for name, array in arrays.items() if name not in inputs}
