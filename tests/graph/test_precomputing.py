"""An engine computes nothing that depends on no input."""

import numpy as np
import onnx
import pytest

import trtconv
from tests.support import graphs
from tests.support.graphs import assert_same, onnx_runtime

# From a mask of ones to sines of its running sums, as a DETR places its tokens.
POSITIONS = """
    ones = ConstantOfShape<value=float[1]{1}>(image) mask = Resize(ones, , , level)
    down = CumSum(mask, two) across = CumSum(mask, three) both = Add(down, across)
    angles = Div(both, periods) positions = Sin(angles)
"""


def for_engine(tmp_path, shape, body, /, precision="fp32", **weights):
    """The types of its nodes, and its file's size, having checked the result."""
    path, feeds = tmp_path / "engine.onnx", graphs.random_arrays(x=shape)
    source = graphs.write(tmp_path / "m.onnx", f"g (float{list(shape)} x) => (float[] y) {{ {body} }}", 17, **weights)
    trtconv.convert(source, path, precision=precision)
    assert_same(onnx_runtime(path, feeds), onnx_runtime(source, feeds), 1e-5 if precision == "fp32" else 3e-3)
    return [node.op_type for node in onnx.load(path).graph.node], path.stat().st_size


@pytest.mark.parametrize(("batch", "precision"), [(1, "fp16"), (3, "fp32")])
def test_a_position_embedding_is_stored_once_for_the_batch(batch, precision, tmp_path):
    weights = {"image": [batch, 1, 700, 900], "level": [batch, 1, 88, 113], "two": np.array(2), "three": np.array(3)}
    weights["periods"] = np.geomspace(1, 1e4, 48, dtype=np.float32).reshape(-1, 1, 1)
    kinds, size = for_engine(tmp_path, (batch, 48, 88, 113), f"{POSITIONS} y = Add(x, positions)", precision, **weights)
    assert [kind for kind in kinds if kind != "Cast"] == ["Add"]
    assert size < 1.01 * 4 * 48 * 88 * 113
    trtconv.convert(tmp_path / "m.onnx", tmp_path / "portable.onnx")
    assert (tmp_path / "portable.onnx").stat().st_size < size / 3


# The same, from the sizes of x.
OF_SIZES = """
    sizes = Shape(x) batch = Slice(sizes, first, second) map = Slice(sizes, third, last)
    image = Concat<axis=0>(batch, second, large) level = Concat<axis=0>(batch, second, map)
"""
SIZES = {"first": [0], "second": [1], "third": [2], "last": [4], "large": [70, 90], "two": np.array(2)}
SIZES |= {"three": np.array(3), "periods": np.geomspace(1, 1e4, 8, dtype=np.float32).reshape(-1, 1, 1)}


def of_sizes(tmp_path, axes, body, smallest, largest):
    """The types of the nodes, having checked the result at both shapes."""
    text = f"g (float[{axes}] x) => (float[] y) {{ {OF_SIZES} {body} }}"
    source, path = graphs.write(tmp_path / "m.onnx", text, 17, **SIZES), tmp_path / "engine.onnx"
    trtconv.convert(source, path, precision="fp32", shapes={"x": (smallest, smallest, largest)})
    for feeds in (graphs.random_arrays(x=shape) for shape in (smallest, largest)):
        assert_same(onnx_runtime(path, feeds), onnx_runtime(source, feeds))
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("use", ["y = Add(x, positions)", "y = Concat<axis=1>(x, positions)"])
@pytest.mark.parametrize(
    ("axes", "largest", "is_constant"),
    [
        ("n,8,h,w", (2, 8, 9, 11), True),
        ("n,8,9,11", (5, 8, 9, 11), True),
        ("n,8,h,w", (5, 8, 9, 11), True),
        ("n,8,h,w", (2, 8, 9, 12), False),
    ],
    ids=["one size", "any batch", "any batch of one size", "two sizes"],
)
def test_an_embedding_of_sizes_is_a_constant_if_only_the_batch_varies(axes, largest, is_constant, use, tmp_path):
    kinds = of_sizes(tmp_path, axes, POSITIONS + use, (2, 8, 9, 11), largest)
    assert kinds.isdisjoint({"CumSum", "Resize", "Sin"}) == is_constant


@pytest.mark.parametrize(
    "step",
    [
        "c = CumSum(positions, first)",
        "count = Cast<to=1>(batch) c = Div(positions, count)",
        "total = ReduceSum(positions, first) c = Sub(positions, total)",
        "c = Softmax<axis=0>(positions)",
    ],
)
def test_what_depends_on_the_batch_is_computed(step, tmp_path):
    kinds = of_sizes(tmp_path, "n,8,9,11", f"{POSITIONS} {step} y = Add(x, c)", (1, 8, 9, 11), (3, 8, 9, 11))
    assert "Sin" in kinds


def test_a_file_for_one_size_refuses_another(tmp_path):
    of_sizes(tmp_path, "n,8,h,w", POSITIONS + "y = Add(x, positions)", (1, 8, 9, 1), (1, 8, 9, 1))
    assert onnx.load(tmp_path / "engine.onnx").graph.input == onnx.load(tmp_path / "m.onnx").graph.input
    with pytest.raises(trtconv.Error, match="the one size that it was converted for"):
        trtconv.build(tmp_path / "engine.onnx", tmp_path / "m.engine", shapes={"x": (1, 8, 9, 5)})
    with pytest.raises(Exception, match="shape limit"):
        onnx_runtime(tmp_path / "engine.onnx", graphs.random_arrays(x=(1, 8, 9, 5)))


@pytest.mark.parametrize(
    ("mask", "kept"),
    [([[False], [False]], False), ([[True], [False]], True), ([[[False]], [[False]]], True), ([[True], [True]], True)],
)
def test_a_mask_that_fills_nothing_goes(mask, kept, tmp_path):
    kinds, _ = for_engine(tmp_path, (2, 3), "y = Where(mask, fill, x)", mask=mask, fill=np.float32(7))
    assert ("Where" in kinds) == kept


@pytest.mark.parametrize(("axis", "index", "kept"), [(1, -1, False), (-2, 1, False), (0, 1, True), (1, [1], True)])
def test_of_a_stack_only_the_item_that_is_read_is_computed(axis, index, kept, tmp_path):
    body = "e = Exp(x) a = Unsqueeze(e, one) b = Unsqueeze(x, one) s = Concat<axis=1>(a, b) "
    kinds, _ = for_engine(tmp_path, (2, 3), f"{body} y = Gather<axis={axis}>(s, i)", one=[1], i=np.array(index))
    assert ("Exp" in kinds) == kept


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ("c = Expand(row, shape)", "Expand"),
        ("c = Tile(row, times)", "Tile"),
        ("c = ConstantOfShape(shape)", "ConstantOfShape"),
        ("wide = Expand(row, shape) c = Exp(wide)", "Expand"),
    ],
)
def test_a_broadcast_is_not_stored(steps, kept, tmp_path):
    weights = {"row": (1, 1000), "shape": [5000, 1000], "times": [5000, 1]}
    kinds, size = for_engine(tmp_path, (1, 1000), f"{steps} y = Concat<axis=0>(x, c)", **weights)
    assert (kinds, size < 10_000) == ([kept, "Concat"], True)


def test_what_would_swell_the_engine_is_left_to_it(tmp_path):
    body = "table = Mul(column, row) y = MatMul(x, table)"
    kinds, size = for_engine(tmp_path, (1, 6000), body, column=(6000, 1), row=(1, 6000))
    assert (kinds, size < 100_000) == (["Mul", "MatMul"], True)


def test_random_numbers_and_a_weight_s_pair_stay(tmp_path):
    body = "q = QuantizeLinear(w, step, zero) d = DequantizeLinear(q, step, zero) t = Transpose(d) "
    body += "p = QuantizeLinear(x, step, zero) e = DequantizeLinear(p, step, zero) m = MatMul(e, t) "
    body += "noise = RandomUniformLike(bias) small = Mul(noise, step) y = Add(m, small)"
    weights = {"w": (600, 600), "bias": (600,), "step": np.float32(0.02), "zero": np.int8(0)}
    source = graphs.write(tmp_path / "m.onnx", f"g (float[2, 600] x) => (float[] y) {{ {body} }}", 17, **weights)
    trtconv.convert(source, tmp_path / "engine.onnx", precision="int8")
    kinds = [node.op_type for node in onnx.load(tmp_path / "engine.onnx").graph.node]
    assert (kinds.count("DequantizeLinear"), kinds.count("RandomUniformLike")) == (2, 1)


@pytest.mark.parametrize(
    ("view", "axis", "index", "kept"),
    [
        ([1, 6, 2, 3, 3], 1, -2, False),
        ([2, 3, 2, 3, 3], 1, 1, True),
        ([1, 2, 6, 3, 3], 1, 1, True),
        ([1, 6, 2, 3, 3], 2, 1, True),
        ([1, 6, 2, 3, 3], 1, [1], True),
    ],
)
def test_a_frame_of_a_batch_is_a_slice(view, axis, index, kept, tmp_path):
    body = f"clip = Reshape(x, view) y = Gather<axis={axis}>(clip, i)"
    kinds, _ = for_engine(tmp_path, (6, 2, 3, 3), body, view=view, i=np.array(index))
    assert kinds == (["Reshape", "Gather"] if kept else ["Slice"])


@pytest.mark.parametrize(
    ("batch", "axis", "view", "kept"),
    [
        (1, 1, [2, 2, 3, 3], False),
        (2, 1, [2, 4, 3, 3], False),
        (2, 1, [4, 2, 3, 3], True),
        (1, 2, [1, 4, 3, 3], True),
        (1, 1, [4, 1, 3, 3], True),
        (1, 1, [2, 2, 9, 1], True),
    ],
)
def test_a_view_of_stacked_frames_is_a_concatenation(batch, axis, view, kept, tmp_path):
    body = f"e = Exp(x) a = Unsqueeze(e, at) b = Unsqueeze(x, at) s = Concat<axis={axis}>(a, b) y = Reshape(s, view)"
    kinds, _ = for_engine(tmp_path, (batch, 2, 3, 3), body, at=[axis], view=view)
    assert ("Unsqueeze" in kinds) == kept
