"""The child process of conv_choice: layer_timer GPU TIMING_CACHE FILE...

It writes a line once it is ready, and then each file's microseconds, or 0 for one that does not build.
"""

import itertools
import math
import os
import sys
from typing import Any

import numpy as np
from cuda.bindings import driver

from trtconv.building.backend import Backend, get_backend
from trtconv.building.plan import build_plan
from trtconv.device import cuda
from trtconv.device.device_array import upload
from trtconv.device.graphs import GraphCache
from trtconv.errors import Error
from trtconv.onnx_files.model_file import load_model

_CALLS, _REPLAYS = 4, 5


def _time(backend: Backend, path: str, timing_cache: str | None) -> float:
    def as_inside_a_network(network: Any) -> None:
        """Otherwise both ways would pay for reformatting their input and output."""
        for tensor in (*map(network.get_input, range(network.num_inputs)), network.get_output(0)):
            if tensor.dtype != backend.trt.float32:
                formats = backend.trt.TensorFormat
                tensor.allowed_formats = 1 << int(formats.DHWC8 if len(tensor.shape) == 5 else formats.HWC8)

    plan = build_plan(backend, load_model(path), [{}], timing_cache, adjust=as_inside_a_network)
    engine = backend.runtime().deserialize_cuda_engine(plan)
    execution = engine.create_execution_context() if engine else None
    if execution is None:
        raise Error(backend.take_errors())
    noise, buffers = np.random.default_rng(0).standard_normal(2**16).astype(np.float16), []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        batch, channels, *sizes = engine.get_tensor_shape(name)
        halves = (
            batch
            * (channels + -channels % 8)
            * math.prod(sizes)
            * (2 if engine.get_tensor_dtype(name) == backend.trt.float32 else 1)
        )
        buffers.append(upload(np.resize(noise, halves)))
        execution.set_tensor_address(name, buffers[-1].__cuda_array_interface__["data"][0])

    context = cuda.Context.current()
    graphs = GraphCache(context, True)
    stream = cuda.new_stream(context, graphs, blocking=True)
    events = [cuda.new_event(context, graphs, timing=True) for _ in range(_REPLAYS + 2)]
    for event in events:
        if not graphs.launch(None, lambda on: all(execution.execute_async_v3(on) for _ in range(_CALLS)), stream):
            raise Error(backend.take_errors())
        cuda.check(driver.cuEventRecord(event, stream))
    cuda.check(driver.cuStreamSynchronize(stream))
    return (
        1000
        / _CALLS
        * min(float(cuda.check(driver.cuEventElapsedTime(*pair))) for pair in itertools.pairwise(events[1:]))
    )


def main(ordinal: str, timing_cache: str, *paths: str) -> None:
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints stays out of the results.
    backend = get_backend()
    with cuda.Context.primary(int(ordinal)):
        backend.builders.keep_for(backend)
        backend.with_builder(lambda _: None)  # Loading its kernels is no part of the first layer's time.
        print(0, file=results)
        for path in paths:
            try:
                print(_time(backend, path, timing_cache or None), file=results)
            except Error as error:
                print(error, file=sys.stderr)
                print(0, file=results)


if __name__ == "__main__":
    main(*sys.argv[1:])
