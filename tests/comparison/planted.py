"""Small models, each with one weakness in FP16. Each function gives the file, its inputs and the guilty layer.

With `plugins`, the layers are deformable convolutions that do not move. TensorRT 8 may run a small standard layer in
FP32 because that is quicker, which would hide the weakness, but it must give a plugin the types that it states.
"""

import numpy as np

from tests.support import graphs

SHAPE = (1, 16, 8, 8)


def weight(seed, gain=1.0):
    return graphs.random_arrays(seed, w=(16, 16, 1, 1))["w"] * np.float32(gain / 4)


def _write(folder, plugins, layers, extra_inputs="", **weights):
    """A layer is a line of ONNX, or (name, output, input, weight) for a convolution."""
    call = "DeformConv({}, {}, still)" if plugins else "Conv({}, {})"
    lines = [
        layer if isinstance(layer, str) else f'["{layer[0]}"] {layer[1]} = {call.format(*layer[2:])}'
        for layer in layers
    ]
    ports = "float[1,16,8,8] x" + (", float[1,2,8,8] still" if plugins else "") + extra_inputs
    path = graphs.write(folder / "m.onnx", f"g ({ports}) => (float[1,16,8,8] y) {{ {' '.join(lines)} }}", **weights)
    return path, graphs.random_arrays(9, x=SHAPE) | ({"still": np.zeros((1, 2, 8, 8), np.float32)} if plugins else {})


def overflow(folder, plugins):
    layers = [("stem", "a", "x", "w0"), ("block.grow", "b", "a", "w1"), ("block.shrink", "c", "b", "w2")]
    weights = {"w0": weight(0, 100), "w1": weight(1, 2000), "w2": weight(2, 0.01), "w3": weight(3)}
    return *_write(folder, plugins, [*layers, ("head", "y", "c", "w3")], **weights), "block.grow"


def cancellation(folder, plugins):
    layers = [("stem", "a", "x", "w0"), ("left", "b", "a", "w1"), ("right", "c", "a", "w2"), '["gap"] d = Sub(b, c)']
    weights = {"w0": weight(0), "w1": weight(1), "w2": weight(1) + weight(2, 2e-3), "w3": weight(3, 100)}
    return *_write(folder, plugins, [*layers, ("head", "y", "d", "w3")], **weights), "gap"


def large_offsets(folder, plugins):
    """The layer reads the far end of a long image, where FP16 counts in half pixels."""
    call = "DeformConv(x, w0, still, far)" if plugins else "Conv(x, w0, far)"
    layers = [
        f'["warp.offset"] o = {call}',
        '["warp"] a = DeformConv<strides=[1,128]>(image, w1, o)',
        ("head", "y", "a", "w2"),
    ]
    weights = {"w0": weight(0)[:2], "far": np.float32([0, 600]), "w1": weight(1), "w2": weight(2)}
    path, inputs = _write(folder, plugins, layers, ", float[1,16,8,1024] image", **weights)
    return path, inputs | graphs.random_arrays(8, image=(1, 16, 8, 1024)), "warp"


WEAKNESSES = (overflow, cancellation, large_offsets)
