"""Other tools' nodes in small files, with their results computed in NumPy from the definitions."""

import importlib
import itertools
from dataclasses import dataclass

import numpy as np
import onnx

from tests.support import graphs


def read_at(image, y, x):
    """Bilinear interpolation of [H, W, C], with zero outside."""
    rows, columns = (
        np.maximum(1 - np.abs(np.arange(size) - at), 0) for size, at in zip(image.shape, (y, x), strict=False)
    )
    return np.einsum("h,w,hwc->c", rows, columns, image)


def convolve(x, offset, w, mask=None, b=None, stride=(1, 1), pad=(0, 0), dilation=(1, 1)):
    columns, group_channels, *kernel = w.shape
    batch, _, *sizes = offset.shape
    offset = offset.reshape(batch, -1, *kernel, 2, *sizes).astype(float)
    mask = np.ones_like(offset[..., 0, :, :]) if mask is None else mask.reshape(batch, -1, *kernel, *sizes)
    images = x.reshape(batch, offset.shape[1], -1, *x.shape[2:]).transpose(0, 1, 3, 4, 2)
    samples = np.zeros((*mask.shape, images.shape[-1]))
    for index in np.ndindex(mask.shape):
        n, g, u, v, i, j = index
        at = np.multiply((i, j), stride) - pad + np.multiply((u, v), dilation) + offset[n, g, u, v, :, i, j]
        samples[index] = mask[index] * read_at(images[n, g], *at)
    samples = np.moveaxis(samples, -1, 2).reshape(batch, -1, group_channels, *kernel, *sizes)
    sums = np.einsum("ngcuvij,gocuv->ngoij", samples, w.reshape(samples.shape[1], -1, *w.shape[1:]))
    return sums.reshape(batch, columns, *sizes) + (0 if b is None else b[:, None, None])


def sample(x, offset, mask, kernel, stride, pad, dilation, groups, scale, remove_center=False):
    taps = [(u, v) for v in range(kernel[1]) for u in range(kernel[0])]
    if remove_center:
        taps.remove((kernel[0] // 2, kernel[1] // 2))
    x, offset, mask = (array.reshape(*array.shape[:3], groups, -1) for array in (x, offset, mask))
    centre = np.multiply(dilation, np.subtract(kernel, 1)) // 2
    result = np.zeros((*mask.shape[:4], x.shape[4]))
    for n, i, j, g, k in np.ndindex(mask.shape):
        move = np.multiply(taps[k], dilation) - centre + offset[n, i, j, g, [2 * k + 1, 2 * k]]
        at = np.multiply((i, j), stride) - pad + centre + move * scale
        result[n, i, j, g] += mask[n, i, j, g, k] * read_at(x[n, :, :, g], *at)
    return result.reshape(*result.shape[:3], -1)


def sample_packed(x, packed, kernel, stride, pad, dilation, groups, scale):
    taps = kernel[0] * kernel[1]
    parts = packed[..., : 3 * taps * groups].reshape(*packed.shape[:3], groups, -1)
    return sample(x, parts[..., : 2 * taps], parts[..., 2 * taps :], kernel, stride, pad, dilation, groups, scale)


def attend(value, sizes, locations, weights):
    levels = np.split(value, np.cumsum(np.prod(sizes, 1))[:-1], 1)
    result = np.zeros((*weights.shape[:3], value.shape[3]))
    for n, q, m, level, p in itertools.product(*map(range, weights.shape)):
        image = levels[level][n, :, m].reshape(*sizes[level], -1)
        at = locations[n, q, m, level, p, ::-1] * sizes[level] - 0.5
        result[n, q, m] += weights[n, q, m, level, p] * read_at(image, *at)
    return result.reshape(*result.shape[:2], -1)


def declare(arrays):
    kinds = {"float32": "float", "float64": "double"}
    return ", ".join(
        f"{kinds.get(array.dtype.name, array.dtype.name)}{list(array.shape) or ''} {name}"
        for name, array in arrays.items()
    )


@dataclass
class Case:
    """One node, which makes `y`."""

    node: str
    inputs: dict
    weights: dict
    want: np.ndarray
    opset: int = 11

    @property
    def result(self):
        return f"float{list(self.want.shape)}"

    def write(self, path, body=None, more_inputs=None, functions=""):
        inputs, body = declare(self.inputs | (more_inputs or {})), body or f'["theirs"] y = {self.node}'
        text = f"g ({inputs}) => ({self.result} y) {{ {body} }} {functions}"
        return graphs.write(path, text, self.opset, **self.weights)


def _convolutions():
    inputs = graphs.random_arrays(x=(2, 8, 6, 7), offset=(2, 48, 3, 7), mask=(2, 24, 3, 7))
    weights = graphs.random_arrays(1, w=(6, 4, 3, 2), b=(6,))
    window = {"stride": (2, 1), "pad": (1, 2), "dilation": (1, 4)}
    unmasked, unbiased = {"x": inputs["x"], "offset": inputs["offset"]}, {"w": weights["w"]}
    v1, v2 = convolve(**unmasked, **unbiased, **window), convolve(**inputs, **weights, **window)
    shared = "stride=[2,1], dilation=[1,4], groups=2, deform_groups=4"
    for domain, padding in (("mmcv", "[1,2]"), ("mmdeploy", "[1,1,2,2]")):
        node = f"{domain}.MMCVDeformConv2d<{shared}, padding={padding}, bias=0, im2col_step=32>(x, offset, w)"
        yield f"{domain}-v1", Case(node, unmasked, unbiased, v1)
        node = f"{domain}.MMCVModulatedDeformConv2d<{shared}, padding=[1,2]>(x, offset, mask, w"
        yield f"{domain}-v2", Case(f"{node}, b)", inputs, weights, v2)
    yield "v2-without-bias", Case(f"{node})", inputs, unbiased, v2 - weights["b"][:, None, None])
    node = "DeformConv<strides=[2,1], pads=[1,0,0,4], dilations=[1,4], group=2, offset_group=4, kernel_shape=[3,2]>"
    want = convolve(**inputs, **weights, **window | {"pad": (1, 0)})
    yield "standard", Case(f"{node}(x, w, offset, b, mask)", inputs, weights, want, 19)
    inputs = graphs.random_arrays(x=(2, 8, 6, 7), offset=(2, 48, 3, 4), mask=(2, 24, 3, 4))
    node = "ModulatedDeformConv2d<stride=[2,2], padding=[1,1], dilation=[1,1], group=2, deformable_group=4>"
    want = convolve(**inputs, **weights, stride=(2, 2), pad=(1, 1))
    yield "nvidia", Case(f"{node}(x, offset, mask, w, b)", inputs, weights, want)
    weights = graphs.random_arrays(1, w=(6, 8, 3, 2), b=(6,))
    want = convolve(**inputs, **weights, stride=(2, 2), pad=(1, 1))
    yield "ungrouped", Case(f"{node.replace(' group=2', ' group=1')}(x, offset, mask, w, b)", inputs, weights, want)


def _samplings():
    window = (3, 5), (2, 1), (1, 4), (1, 2), 2, 1.5
    inputs = graphs.random_arrays(x=(2, 6, 5, 16), offset=(2, 3, 5, 56), mask=(2, 3, 5, 28))
    node = (
        "mmdeploy.TRTDCNv3<kernel_h=3, kernel_w=5, stride_h=2, stride_w=1, pad_h=1, pad_w=4, dilation_h=1, "
        "dilation_w=2, group=2, group_channels=8, offset_scale=1.5, im2col_step=256, remove_center=1>(x, offset, mask)"
    )
    yield "dcnv3", Case(node, inputs, {}, sample(*inputs.values(), *window, remove_center=True))
    inputs = graphs.random_arrays(x=(2, 6, 5, 16), offset=(2, 6, 5, 36), mask=(2, 6, 5, 18))
    node = (
        "mmdeploy.TRTDCNv3<kernel_h=3, kernel_w=3, stride_h=1, stride_w=1, pad_h=1, pad_w=1, dilation_h=1, "
        "dilation_w=1, group=2, group_channels=8, offset_scale=2.0, im2col_step=256>(x, offset, mask)"
    )
    yield "dcnv3-square", Case(node, inputs, {}, sample(*inputs.values(), (3, 3), (1, 1), (1, 1), (1, 1), 2, 2.0))
    inputs = graphs.random_arrays(x=(2, 6, 5, 16), offset=(2, 3, 5, 96))
    node = (
        "custom_op.DCNv4_Plugin<kh=3, kw=5, sh=2, sw=1, ph=1, pw=4, dh=1, dw=2, group=2, group_channels=8, "
        "offscale=1.5, step=256, remove_center=0>(x, offset)"
    )
    yield "dcnv4", Case(node, inputs, {}, sample_packed(*inputs.values(), *window))


def _attention():
    inputs = graphs.random_arrays(x=(2, 26, 2, 4), offset=(2, 5, 2, 2, 3, 2), mask=(2, 5, 2, 2, 3))
    inputs["offset"] = 0.5 + 0.4 * inputs["offset"]
    levels = {"sizes": np.array([[4, 5], [3, 2]]), "starts": np.array([0, 20])}
    node = "mmdeploy.MMCVMultiScaleDeformableAttention<im2col_step=64>(x, sizes, starts, offset, mask)"
    return Case(node, inputs, levels, attend(inputs["x"], levels["sizes"], inputs["offset"], inputs["mask"]))


CASES = {**dict(_convolutions()), **dict(_samplings()), "attention": _attention()}


def onnx_node_tests():
    """From their generator, since not every build of the package has them as files."""
    importlib.import_module("onnx.backend.test.case.node.deformconv")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in cases if "deform_conv" in case.name]


def write_node_test(case, path):
    """Gives the inputs by name, and the outputs."""
    onnx.save(case.model, path)
    ((inputs, outputs),) = case.data_sets
    return dict(zip((port.name for port in case.model.graph.input), inputs, strict=True)), outputs


def quantised(path):
    """A deformable layer between two INT8 convolutions. Gives the inputs and the output."""
    arrays = graphs.random_arrays(x=(1, 32, 8, 8), offset=(1, 18, 8, 8), w=(32, 32, 3, 3), a=(32, 32, 1, 1))
    x, offset, w, a = arrays["x"], arrays["offset"], arrays["w"] / 16, arrays["a"] / 6

    def pair(name, step="step"):
        return f"{name}q = QuantizeLinear({name}, {step}, zero) {name}d = DequantizeLinear({name}q, {step}, zero)"

    def rounded(array, step=1 / 32):
        return np.clip(np.round(array / step), -128, 127) * step

    text = f"""g (float[1,32,8,8] x, float[1,18,8,8] offset) => (float[1,32,8,8] y) {{
        {pair("x")} {pair("a", "fine")} ["first"] f = Conv(xd, ad)
        ["dcn"] d = DeformConv<pads=[1,1,1,1]>(f, w, offset)
        {pair("d")} {pair("c", "fine")} ["last"] l = Conv(dd, cd) y = Relu(l) }}"""
    steps = {"step": np.float32(1 / 32), "fine": np.float32(1 / 256), "zero": np.int8(0)}
    graphs.write(path, text, w=w, a=a, c=-a, **steps)
    pointwise = rounded(a[..., 0, 0], 1 / 256)
    middle = convolve(np.einsum("oc,nchw->nohw", pointwise, rounded(x)), offset, w, pad=(1, 1))
    want = np.einsum("oc,nchw->nohw", rounded(-a[..., 0, 0], 1 / 256), rounded(middle))
    return {"x": x, "offset": offset}, np.maximum(want, 0)
