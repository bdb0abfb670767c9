"""python -m tests.support.selftest_cases: writes the cases that `doctor --full` lacks. It never replaces a file."""

import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import trtconv
from tests.support import graphs, stored
from trtconv.runtime.loading import load_runnable
from trtconv.selftest.checks import CASES

DEPTHWISE = "Conv<group={}, pads=[1,1,1,1,1,1]>"
MASKED = "trtconv.TrtconvMaskedConv<pads=[1,1,1,1], fill=0.5>"
TOWER = """
    above{0} = Greater(in_mask{0}, zero)
    mask{0} = Cast<to=6>(above{0})
    pixels{0}, count{0} = trtconv.TrtconvActivePixels(mask{0})
    first{0} = {1}(in_x{0}, pixels{0}, count{0}, w)
    second{0} = {1}(first{0}, pixels{0}, count{0}, w)
    y{0} = {1}(second{0}, pixels{0}, count{0}, w)
"""
# The text, and the weights. On the wide map, FP16 could not tell the positions of neighbouring pixels apart.
GRAPHS = {
    **{
        f"{mode}_sample": (
            f"""g (float[1,1,2,2100] in_x, float[1,4,8,2] in_step) => (float[1,1,4,8] y) {{
                grid = Add(base, in_step)
                y = GridSample<mode="{mode}">(in_x, grid)
            }}""",
            {"base": np.random.default_rng(0).uniform(-0.9, 0.9, (1, 4, 8, 2)).astype(np.float32)},
        )
        for mode in ("linear", "cubic")
    },
    "skip_join": (
        f"""g (float[1,8,4,4,4] in_x) => (float[1,16,4,4,4] y) {{
            skip = {DEPTHWISE.format(8)}(in_x, first)
            deep = {DEPTHWISE.format(8)}(skip, second)
            joined = Concat<axis=1>(deep, skip)
            y = {DEPTHWISE.format(16)}(joined, last)
        }}""",
        {"first": (8, 1, 3, 3, 3), "second": (8, 1, 3, 3, 3), "last": (16, 1, 3, 3, 3)},
    ),
    "branch": (
        """g (float[1,8,4,4] in_x, float[1,18,4,4] in_offset, bool in_taken) => (float[1,8,4,4] y) {
            y = If<then_branch = a () => (float[1,8,4,4] p) { p = DeformConv<pads=[1,1,1,1]>(in_x, w, in_offset) },
                   else_branch = b () => (float[1,8,4,4] q) { q = Neg(in_x) }>(in_taken)
        }""",
        {"w": (8, 8, 3, 3)},
    ),
    "upsampling": (
        "g (float[1,8,4,4] in_x) => (float[1,8,8,8] y) { y = ConvTranspose<strides=[2,2]>(in_x, w) }",
        {"w": (8, 8, 2, 2)},
    ),
    "frame": (
        "g (uint8[1,6,8,3] in_x) => (float[1,3,6,8] y) { t = Transpose<perm=[0,3,1,2]>(in_x) y = Cast<to=1>(t) }",
        {},
    ),
    "pyramid": (
        f"""g (float[1,8,6,7] in_x0, float[1,1,6,7] in_mask0, float[1,8,3,4] in_x1, float[1,1,3,4] in_mask1)
        => (float[1,8,6,7] y0, float[1,8,3,4] y1) {{ {TOWER.format(0, MASKED)} {TOWER.format(1, MASKED)} }}""",
        {"w": graphs.random_arrays(w=(8, 8, 3, 3))["w"] / 8, "zero": np.float32(0)},
    ),
    "deform_pack": (
        """g (float[1,64,6,7] in_x) => (float[1,8,6,7] y) {
            offset = Conv<pads=[1,1,1,1]>(in_x, v)
            y = DeformConv<pads=[1,1,1,1]>(in_x, w, offset)
        }""",
        {"v": graphs.random_arrays(v=(18, 64, 3, 3))["v"] / 32, "w": (8, 64, 3, 3)},
    ),
    "flow_guided": (
        """g (float[2,8,5,6] in_x, float[2,2,5,6] in_flow) => (float[2,8,5,6] y) {
            s = Conv(in_x, v) o, m = Split<axis=1>(s, parts) bounded = Tanh(o) mask = Sigmoid(m)
            flows = Concat<axis=1>(in_flow, in_flow) offset = Add(bounded, flows)
            y = DeformConv<offset_group=2>(in_x, w, offset, , mask)
        }""",
        {"v": graphs.random_arrays(v=(6, 8, 1, 1))["v"] / 8, "parts": np.array([4, 2]), "w": (8, 8, 1, 1)},
    ),
    "norms": (
        """g (float[2,8,5,8] in_x, float[2,2,5,8] in_offset) => (float[2,8,5,8] y) {
            d = DeformConv(in_x, w, in_offset) n = InstanceNormalization(d, scale, bias) r = Relu(n)
            sum = Add(r, in_x) y = LayerNormalization(sum, scale, bias)
        }""",
        {"w": (8, 8, 1, 1), "scale": (8,), "bias": (8,)},
    ),
    "tokens": (
        """g (float[2,8,5,6] in_x, float[2,2,5,6] in_offset) => (float[2,39,16] y) {
            a = DeformConv(in_x, w, in_offset) b = Conv<strides=[2,2]>(in_x, w)
            p = Reshape(a, flat) q = Reshape(b, flat) c = Concat<axis=2>(p, q) t = Transpose<perm=[0,2,1]>(c)
            m = MatMul(t, v) s = Add(m, bias) y = Relu(s)
        }""",
        {"w": (8, 8, 1, 1), "flat": np.array([2, 8, -1]), "v": (8, 16), "bias": (16,)},
    ),
    "batch": (
        """g (float[n,8,4,5] in_x, float[n,18,4,5] in_offset) => (float[n,8,4,5] y) {
            y = DeformConv<pads=[1,1,1,1]>(in_x, w, in_offset)
        }""",
        {"w": (8, 8, 3, 3)},
    ),
}


def exact(array):
    """Rounded to values that every precision has."""
    return array.astype(ml_dtypes.bfloat16).astype(np.float16) if array.dtype.kind == "f" else array


def random_input(spec):
    generator, shape = np.random.default_rng(1), [3 if size < 0 else size for size in spec.shape]
    if spec.dtype.kind == "f":
        return generator.standard_normal(shape) / (100 if spec.name == "in_step" else 1)
    return np.ones(shape, bool) if spec.dtype == bool else generator.integers(0, 256, shape, spec.dtype)


def write_values(model, given=None):
    runnable = load_runnable(model)
    inputs = {name: exact(given[name] if given else random_input(spec)) for name, spec in runnable.inputs.items()}
    np.savez_compressed(model.with_suffix(".npz"), **inputs, **runnable(inputs))


def main():
    for source in stored.MODELS:
        if not (CASES / source.name).exists():
            write_values(Path(shutil.copy(source, CASES)), dict(np.load(source.with_suffix(".npz"))))
    for name, (text, weights) in GRAPHS.items():
        if not (model := CASES / f"{name}.onnx").exists():
            with tempfile.TemporaryDirectory() as folder:
                trtconv.convert(graphs.write(Path(folder, "source.onnx"), text, 20, **weights), model)
            write_values(model)


if __name__ == "__main__":
    main()
