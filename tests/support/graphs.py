"""Small ONNX files, written in ONNX's text form."""

import numpy as np
import onnx

from trtconv.converter import load_converted
from trtconv.graph import edit
from trtconv.runtime.loading import load_runnable

DOMAINS = ("mmcv", "mmdeploy", "custom_op", "trtconv", "other")


def write(path, text, opset=19, **weights):
    """A tuple among `weights` stands for random floats of that shape."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in DOMAINS if f"{domain}." in text)])
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]>\n{text}")
    arrays = random_arrays(**weights)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, path)
    return path


def random_arrays(seed=0, **shapes):
    generator = np.random.default_rng(seed)
    return {
        name: generator.standard_normal(shape, np.float32) if isinstance(shape, tuple) else np.asarray(shape)
        for name, shape in shapes.items()
    }


def inputs_for(path, seed=1):
    shapes = {
        port.name: tuple(dim.dim_value or 2 for dim in port.type.tensor_type.shape.dim)
        for port in onnx.load(path).graph.input
    }
    return random_arrays(seed, **shapes)


def op_types(path):
    """After conversion."""
    return [node.op_type for node in edit.walk(load_converted(path))]


def ours(path, inputs):
    return list(load_runnable(path)(inputs).values())


def onnx_runtime(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def assert_same(got, want, tolerance=1e-5):
    assert len(got) == len(want)
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        error, size = (np.linalg.norm(array.ravel()) for array in (ours.astype(float) - theirs, theirs.astype(float)))
        assert error <= tolerance * size, f"the error is {error:.2e} of {size:.2e}"
