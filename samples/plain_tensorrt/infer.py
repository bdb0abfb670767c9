"""Runs an engine with TensorRT and PyCUDA. Of trtconv it needs only the plugin library.

python infer.py model.engine --plugins lib/libtrtconv_trt10.so --inputs in.npz -o out.npz
"""

import argparse
import ctypes
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pycuda.driver as cuda
import tensorrt as trt

Arrays = dict[str, Any]


def numpy_type(engine: Any, name: str) -> np.dtype[Any]:
    kind = engine.get_tensor_dtype(name).name  # trt.nptype of TensorRT 8.5 fails with today's NumPy.
    return np.dtype({"FLOAT": "float32", "HALF": "float16"}.get(kind, kind.lower()))


def infer(plan: bytes, plugins: Path, given: Arrays) -> Arrays:
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    ctypes.CDLL(str(plugins.absolute()))  # The library registers its plugins with the TensorRT that is loaded.
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        sys.exit("TensorRT cannot load the engine.")
    context = engine.create_execution_context()

    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    inputs = {}
    for name in names:
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
            if name not in given:
                sys.exit(f"The input '{name}' is missing.")
            inputs[name] = np.asarray(given[name], numpy_type(engine, name), order="C")
            if not context.set_input_shape(name, inputs[name].shape):
                sys.exit(f"The engine does not take '{name}' with the shape {inputs[name].shape}.")
    outputs = {
        name: np.empty(tuple(context.get_tensor_shape(name)), numpy_type(engine, name))
        for name in names
        if name not in inputs
    }

    buffers = {name: cuda.mem_alloc(max(array.nbytes, 1)) for name, array in (inputs | outputs).items()}
    for name, buffer in buffers.items():
        context.set_tensor_address(name, int(buffer))
    stream = cuda.Stream()
    for name, array in inputs.items():
        cuda.memcpy_htod_async(buffers[name], array, stream)
    if not context.execute_async_v3(stream.handle):
        sys.exit("TensorRT cannot run the engine.")
    stream.synchronize()
    for name, array in outputs.items():
        cuda.memcpy_dtoh(array, buffers[name])
    return outputs


def real_rows(outputs: Arrays) -> Arrays:
    """A point-cloud model has a fixed capacity of rows, and says how many it used."""
    for name, flag in outputs.items():
        if name.endswith("__overflow") and flag.item():
            sys.exit(f"{name}: the layer needs {flag.item()} rows. Build the engine with a larger capacity.")
    return {
        name: array[: outputs[f"{name}__count"].item()] if f"{name}__count" in outputs else array
        for name, array in outputs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs an engine with TensorRT and PyCUDA.")
    parser.add_argument("engine", type=Path)
    parser.add_argument("--plugins", type=Path, required=True, help="libtrtconv_trt<major version of TensorRT>.so")
    parser.add_argument("--inputs", required=True, help="an .npz file with one array for each input")
    parser.add_argument("-o", "--output", required=True, help="the .npz file to write")
    arguments = parser.parse_args()
    cuda.init()
    device = cuda.Device(0).retain_primary_context()
    device.push()
    try:
        outputs = infer(arguments.engine.read_bytes(), arguments.plugins, dict(np.load(arguments.inputs)))
    finally:
        device.pop()
    np.savez(arguments.output, **real_rows(outputs))
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
