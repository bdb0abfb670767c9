"""What `build` does to the layers of a sparse model: each graph must give what it gave, with its padding poisoned."""

import collections

import numpy as np
import pytest

from tests.support import graphs
from tests.support.sparse_models import poisoned_padding  # noqa: F401
from trtconv import converter
from trtconv.graph import edit, nodes, pipeline
from trtconv.graph.precision import specialise
from trtconv.onnx_files.model_file import save_model

ROWS = 60
HALVE = "kernel_shape=[3,3,3], strides=[2,2,2], pads=[1,1,1,1,1,1]"
# The input's level with `a`, and a coarser one with `b` and `c`.
LEVELS = f"""
    near = trtconv.TrtconvSparseMap<kernel_shape=[3,3,3], pads=[1,1,1,1,1,1]>(sites, sites)
    a = trtconv.TrtconvSparseConv(x, near, w)
    ["level"] coarse, count, flag = trtconv.TrtconvSparseSites<{HALVE}, spatial_shape=[2,3,4], capacity=-1>(sites)
    down = trtconv.TrtconvSparseMap<{HALVE}>(sites, coarse, "", count)
    b = trtconv.TrtconvSparseConv(a, down, w, count)
    around = trtconv.TrtconvSparseMap<kernel_shape=[3,3,3], pads=[1,1,1,1,1,1]>(coarse, coarse, count, count)
    c = trtconv.TrtconvSparseConv(b, around, w, count)
"""
DENSE = "trtconv.TrtconvToDense<spatial_shape=[2,3,4], batch_size=2>({}, coarse, count)"
FROM_POINTS = """
    means, sites, voxels, spare = trtconv.TrtconvVoxelize<spatial_shape=[4,6,8], voxel_size=[0.2,0.3,0.4]>(points)
    x = Identity(means)
"""
BACK = f"""
    up = trtconv.TrtconvSparseMap<{HALVE}, transposed=1>(coarse, sites, count)
    y = trtconv.TrtconvSparseConv(c, up, w)
"""
WEIGHTS = graphs.random_arrays(
    w=(8, 27, 8), wide=(8, 27, 16), one=(8, 1, 8), matrix=(8, 16), vector=(8,), long=(16,), triple=(24, 8)
) | {"positive": np.linspace(0.5, 2, 8, dtype=np.float32), "ones": np.ones(16, np.float32)}


def rewritten(folder, body, rank=2, points=False, **settings):
    """The counts of its nodes' types, and the nodes."""
    rng = np.random.default_rng(0)
    if points:
        declared, inputs = (
            f"float[2,{ROWS},8] points",
            {"points": rng.normal(0.8, 0.6, (2, ROWS, 8)).astype(np.float32)},
        )
    else:  # With duplicates, padding frames, and sites outside the grid.
        sites = rng.integers(-1, (2, 5, 4, 9), (ROWS, 4)).astype(np.int32)
        sites[-9:] = sites[:9]
        declared = f"float[{ROWS},8] x, int32[{ROWS},4] sites"
        inputs = {"x": rng.normal(size=(ROWS, 8)).astype(np.float32), "sites": sites}
    text = f"g ({declared}) => (float[{','.join('?' * rank)}] y) {{ {FROM_POINTS * points} {LEVELS} {body} }}"
    path = graphs.write(folder / "m.onnx", text, 20, **{name: x / 4 for name, x in WEIGHTS.items() if name in text})
    model = converter.load_converted(path)
    for step in pipeline.engine_passes(pipeline.Settings(**{"precision": "fp32"} | settings), False):
        if getattr(step, "func", None) is specialise.make_plugins:
            break
        step(model)
    if not settings:
        save_model(model, folder / "rewritten.onnx")
        want, got = (graphs.ours(each, inputs)[0] for each in (path, folder / "rewritten.onnx"))
        assert np.abs(want).max() > 0
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
    return collections.Counter(node.op_type.removeprefix("Trtconv") for node in model.graph), list(model.graph)


@pytest.mark.parametrize(
    ("steps", "copies", "layers"),
    [
        ("j = Concat<axis=1>(b, c) r = trtconv.TrtconvSparseConv(j, around, wide, count)", 0, 4),
        ("j = Concat<axis=-1>(b, c) n = BatchNormalization(j, long, long, long, ones) r = Relu(n)", 1, 3),
        ("j = Concat<axis=1>(b, c, b) r = MatMul(j, triple)", 1, 4),
        ("m = Gemm<alpha=2.0, beta=0.5>(b, matrix, long) n = Mul(m, long) r = LeakyRelu(n)", 0, 3),
        ("m = MatMul(b, matrix) n = Gemm<transB=1>(m, matrix) r = Add(n, b)", 0, 4),
        ("n = LayerNormalization(c, positive, vector) g = Gelu(n) r = Add(g, c)", 2, 3),
        ("s = Sigmoid(b) g = Mul(b, s) r = Sub(g, vector)", 1, 2),
        ("e = Elu<alpha=0.5>(b) t = Tanh(c) r = Add(e, t)", 2, 3),
        ("m = MatMul(c, matrix) r = Gelu(m)", 0, 4),
        ("r = Add(b, b)", 1, 2),
    ],
)
def test_nodes_between_layers_cost_by_the_count(steps, copies, layers, tmp_path):
    types, _ = rewritten(tmp_path, f"{steps} y = {DENSE.format('r')}", 5)
    assert (types.pop("ActivateRows", 0), types.pop("SparseConv")) == (copies, layers)
    assert types.keys() <= {"SparseMap", "SparseCells", "ToDense", "Identity"}


def test_a_node_in_fp32_is_not_folded_into_one_in_fp16(tmp_path):
    body = f'm = MatMul(c, matrix) ["kept"] r = Relu(m) y = {DENSE.format("r")}'
    _, found = rewritten(tmp_path, body, 5, precision="fp16", keep_fp32=["kept"])
    assert [node.outputs[0].dtype.name for node in found if node.op_type == "TrtconvActivateRows"] == ["FLOAT"]


@pytest.mark.parametrize(("source", "needs_map"), [("Relu(a)", False), ("Relu(x)", True), ("Add(a, x)", True)])
def test_a_pointwise_layer_keeps_its_map_only_if_rows_of_one_site_can_differ(source, needs_map, tmp_path):
    body = f"""own = trtconv.TrtconvSparseMap<kernel_shape=[1,1,1]>(sites, sites)
        r = {source} y = trtconv.TrtconvSparseConv(r, own, one)"""
    *_, last = (node for node in rewritten(tmp_path, body)[1] if node.op_type == "TrtconvSparseConv")
    assert (nodes.get_input(last, "map") is not None) == needs_map


@pytest.mark.parametrize(
    ("body", "rank", "points", "bitmaps"),
    [
        (f"y = {DENSE.format('c')}", 5, False, 1),
        (f"s = Softmax(c) y = {DENSE.format('s')}", 5, True, 2),
        (BACK, 2, True, 2),
        (BACK, 2, False, 0),  # Any frame has results.
        ("y = Relu(c)", 2, True, 1),  # The order is seen.
        (f"s = CumSum(c, zero) y = {DENSE.format('s')}", 5, False, 0),
        (f"f = Cast<to=1>(coarse) j = Concat<axis=1>(f, c) y = {DENSE.format('j')}", 5, False, 0),
    ],
)
def test_a_level_gets_a_bitmap_only_where_nothing_can_tell(body, rank, points, bitmaps, tmp_path):
    types, found = rewritten(tmp_path, f"zero = Constant<value_int=0>() {body}", rank, points)
    assert types["SparseCells"] == bitmaps
    (level,) = (node for node in found if node.name == "level")
    assert (edit.shape_of(level.outputs[0])[0] == 2 * 2 * 3 * 4) == (level.op_type == "TrtconvSparseCells")


@pytest.mark.parametrize(
    ("order", "shape", "is_taken"),
    [
        ("0,1,2,3,4", "2,16,3,4", True),
        ("0,2,1,3,4", "2,16,3,4", True),
        ("0,1,4,3,2", "2,32,3,2", True),
        ("0,1,2,3,4", "2,16,4,3", False),
        ("0,2,3,1,4", "2,6,8,4", False),
    ],
)
def test_a_dense_tensor_leaves_as_the_map_that_is_read(order, shape, is_taken, tmp_path):
    body = f"""d = {DENSE.format("c")} t = Transpose<perm=[{order}]>(d)
        shape = Constant<value_ints=[{shape}]>() m = Reshape(t, shape) y = Relu(m)"""
    assert rewritten(tmp_path, body, 4)[0]["Reshape"] == (not is_taken)
