"""What stays in FP32 in an FP16 graph."""

import numpy as np
import pytest

import trtconv
from tests.support import graphs
from trtconv.converter import load_converted
from trtconv.graph.precision.rules import nodes_in_fp32


def kept(tmp_path, body, inputs="float[1,4,5,5] x, bool[1,1,5,5] m", **weights):
    path = graphs.write(tmp_path / "m.onnx", f"g ({inputs}) => (float[] y) {{ {body} }}", w=(4, 4, 1, 1), **weights)
    return {node.op_type for node in nodes_in_fp32(load_converted(path), "fp16", ())}


@pytest.mark.parametrize(
    ("body", "wide"),
    [
        ("c = Conv(x, w) s = Where(m, c, low)", {"TrtconvMaskedConv"}),
        ("c = Conv(x, w) s = Where(m, low, c)", {"Where"}),
        ("f = Cast<to=1>(m) n = Mul(f, low) s = Add(x, n)", {"Mul", "Add"}),
        ("d = Shape(x) n = ConstantOfShape<value=float[1]{-1e9}>(d) s = Where(m, x, n)", {"ConstantOfShape", "Where"}),
    ],
)
def test_a_fill_beyond_fp16_stays_in_fp32_until_it_is_used_up(body, wide, tmp_path):
    with pytest.warns(UserWarning, match="constant of 1e\\+09"):
        found = kept(
            tmp_path, f"{body} p = Softmax(s) y = Tanh(p)", "float[n,4,5,5] x, bool[n,1,5,5] m", low=np.float32(-1e9)
        )
    assert found - {"Shape"} == {*wide, "Softmax"}


def test_a_folded_bias_beyond_fp16(tmp_path):
    with pytest.warns(UserWarning, match="stays in FP32"):
        found = kept(tmp_path, "d = DeformConv(x, w, o) y = Add(d, high)", o=(1, 2, 5, 5), high=np.float32(1e5))
    assert found == {"TrtconvDeformConv"}


@pytest.mark.parametrize(
    "share", ["share = Sub(at, left)", "right = Add(left, one) r = Sub(right, at) share = Sub(one, r)"]
)
def test_written_out_sampling_is_exact_on_a_wide_map(share, tmp_path):
    text = f"""g (float[1,1,2,1500] x, float[1,1,2,1500] shift) => (float[1,1,2,1500] y) {{
        at = Add(shift, columns) left = Floor(at) inside = Clip(left, zero, last) index = Cast<to=7>(inside)
        near = GatherElements<axis=3>(x, index) {share} weighted = Mul(near, share) y = Conv(weighted, w) }}"""
    numbers = {"one": np.float32(1), "zero": np.float32(0), "last": np.float32(1499)}
    source = graphs.write(
        tmp_path / "m.onnx", text, columns=np.arange(1500, dtype=np.float32), w=(1, 1, 1, 1), **numbers
    )
    trtconv.convert(source, tmp_path / "fp16.onnx", precision="fp16")
    inputs = graphs.inputs_for(source)
    graphs.assert_same(graphs.onnx_runtime(tmp_path / "fp16.onnx", inputs), graphs.onnx_runtime(source, inputs), 2e-3)
    assert "Conv" not in {node.op_type for node in nodes_in_fp32(load_converted(source), "fp16", ())}
