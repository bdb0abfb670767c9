"""For an engine, selections become capacities and counts. ONNX Runtime on the standard graph is the reference."""

import contextlib
import os
import random

import numpy as np
import onnx
import pytest

import trtconv
from tests.support import graphs
from tests.support.row_programs import FLOAT, INT64, STEPS, Graph, counted, frames, program
from trtconv.graph.lowering import quirks
from trtconv.runtime.cpu import CpuModel

ROUNDS, SEED = int(os.environ.get("TRTCONV_FUZZ_ROUNDS", "12")), int(os.environ.get("TRTCONV_FUZZ_SEED", "0"))
DATA_SIZED = {"Compress", "NonZero", "Unique"}
ROWS = {"x": (FLOAT, ["n", 4])}
PROFILE = {"x": ((1, 4), (50, 4), (200, 4))}


def kinds(model):
    return {node.op_type for node in model.graph}


def assert_as_standard(model, path, feeds):
    runnable = CpuModel(model)
    for feed in feeds:
        for got, want in zip(runnable(feed).values(), graphs.onnx_runtime(path, feed), strict=False):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(SEED, SEED + ROUNDS))
def test_random_row_programs_are_right_with_poisoned_padding(seed, tmp_path):
    """Each 12 rounds draw every step."""
    names = sorted(STEPS) + ["filter"] * (36 - len(STEPS))
    random.Random(seed // 12).shuffle(names)
    rng, names = random.Random(seed), names[seed % 12 :: 12]
    rows, is_sparse = rng.choice([None, 9]), rng.random() < 0.4
    standard = program(tmp_path / "standard.onnx", names, random.Random(seed), rows or "n")
    path = program(tmp_path / "m.onnx", names, random.Random(seed), rows or "n", is_sparse)
    if is_sparse and seed % 2:  # A file that is read again has lost some of its counts.
        trtconv.convert(path, path)
    target = quirks.TRT8 if seed % 3 else quirks.RTX
    model = counted(path, target, poison=0 if is_sparse and seed % 2 else rng.choice([0.5, 1]), seed=seed)
    assert not kinds(model) & DATA_SIZED
    if rows:  # Nothing waits for a size.
        assert all(value.shape.is_static() for node in model.graph for value in node.outputs)
    assert_as_standard(model, standard, frames(rng, rows))
    if seed % 6 == 0:
        trtconv.build(path, tmp_path / "m.engine", "fp16", None if rows else PROFILE, progress=False)


def test_a_file_that_is_read_again_keeps_a_selection_that_its_counts_were_written_for(tmp_path):
    standard, path = (
        program(tmp_path / f"{is_sparse}.onnx", ["reverse", "join", "sort columns"], random.Random(125), "n", is_sparse)
        for is_sparse in (False, True)
    )
    trtconv.convert(path, path)
    assert "NonZero" in {node.op_type for node in onnx.load(path).graph.node}
    assert_as_standard(counted(path, poison=0), standard, frames(random.Random(0)))


def vector(tmp_path, dtype, function, size="n"):
    g = Graph()
    return g.save(tmp_path / "m.onnx", {"x": (dtype, [size])}, function(g))


def awkward_floats():
    powers = np.ldexp(np.float32(1), np.arange(-149, 128))
    beside = [np.nextafter(powers, np.float32(end)) for end in (0, np.inf)]
    drawn = np.random.default_rng(0).integers(0, 0x7F800000, 2000).astype(np.int32).view(np.float32)
    sizes = np.concatenate([powers, *beside, drawn, np.float32([0, np.inf, np.finfo(np.float32).max, np.nan])])
    return np.random.default_rng(1).permutation(np.concatenate([sizes, -sizes, sizes[::7]]))


@pytest.mark.parametrize("dtype", [FLOAT, INT64])
def test_a_sort_of_any_length_is_exact_and_stable(dtype, tmp_path):
    x = awkward_floats()
    if dtype == INT64:
        x = np.concatenate([x.view(np.int32).astype(np.int64) << np.arange(len(x)) % 33, [2**63 - 1, -(2**63)] * 2])
    path = vector(tmp_path, dtype, lambda g: [g("TopK", "x", g.rows("x"), outputs=2, largest=way)[1] for way in (0, 1)])
    profile = {"x": ((1,), (100,), (20000,))}
    model, ranks = counted(path, profiles=profile), np.unique(x, return_inverse=True)[1]
    assert "TopK" not in kinds(model)
    for got, keys in zip(CpuModel(model)(x=x).values(), (ranks, -ranks), strict=True):
        np.testing.assert_array_equal(got, np.argsort(keys, kind="stable"))
    trtconv.build(path, tmp_path / "m.engine", "fp16", profile, progress=False)
    assert "TopK" in kinds(counted(path, profiles={"x": ((1,), (100,), (3840,))}))


@pytest.mark.parametrize("largest", [0, 1])
def test_nan_is_the_best_score_and_padding_is_worse_than_any(largest, tmp_path):
    def function(g):
        kept = g("Compress", "x", g("Not", g("Equal", "x", 5.0)))
        return g("TopK", kept, g("Min", g.rows(kept), [8]), outputs=2, largest=largest)

    most, model = np.finfo(np.float32).max, counted(vector(tmp_path, FLOAT, function, 10))
    x = np.float32([5, -np.inf, np.nan, -most, 5, np.inf, 1, most, 5, 5])
    values, places, *_ = CpuModel(model)(x=x).values()
    np.testing.assert_array_equal(values, np.sort(x[x != 5])[:: -1 if largest else 1])
    np.testing.assert_array_equal(x[x != 5][places], values)
    assert "TopK" in kinds(model)


def rows_graph(tmp_path, function, opset=18):
    g = Graph(opset)
    return g.save(tmp_path / "m.onnx", ROWS, [function(g)])


def table(*firsts):
    return {"x": np.float32([[first, 1, 2, 3] for first in firsts])}


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda g: g("Add", g.kept("x"), "x"), (1, -2, -2), (1, 1, -2), "number of rows that does not fit"),
        (lambda g: g("Reshape", g.kept("x"), [2, 4]), (1, 2, -2), (1, 1, 1), "number of rows that does not fit"),
        (lambda g: g("Squeeze", g.kept("x"), [0]), (1, -2), (1, 1), "number of rows that does not fit"),
        (lambda g: g("Gather", g.kept("x"), 1), (1, 2, -2), (1, -2, -2), "index that is out of range"),
        (lambda g: g("Squeeze", g.listed(g("Greater", g.column("x"), 0.0))), (1, 2, -2), (1, -2), "squeeze"),
        (
            lambda g: g(
                "ScatterElements", [0, 0], g.labels("x", 2), g("Cast", g.column("x"), to=INT64), reduction="add"
            ),
            (2**23, 2**23 - 1),
            (2**23, 2**23 + 1),
            "cannot compute exactly",
        ),
    ],
)
def test_what_a_capacity_would_hide_is_an_error(function, good, bad, message, tmp_path):
    model = counted(path := rows_graph(tmp_path, function))
    assert_as_standard(model, path, [table(*good)])
    with pytest.raises(trtconv.Error, match=message):
        CpuModel(model)(table(*bad))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda g: g.kept("x"), "n2"),
        (lambda g: g.counting(g("Cast", g("ReduceSum", g("Relu", g.column("x"))), to=INT64)), "n5"),
    ],
)
def test_more_rows_than_a_given_capacity_are_an_overflow(function, name, tmp_path):
    model = counted(path := rows_graph(tmp_path, function), capacity={name: 3})
    assert_as_standard(model, path, [table(1, 1, -2, 1, -2), table(-2)])
    with pytest.raises(trtconv.Error, match=f"'{name}' needs 4 rows"):
        CpuModel(model)(table(1, 1, -2, 1, 1))


def test_a_size_that_nothing_limits_stays_as_it_is(tmp_path):
    path = rows_graph(tmp_path, lambda g: g.counting(g("Cast", g("ReduceSum", g.column(g.kept("x"))), to=INT64)))
    model = counted(path)
    assert not kinds(model) & DATA_SIZED
    assert_as_standard(model, path, [table(100, 200, -2)])


def test_rows_that_cannot_be_followed_keep_their_nonzero_and_the_refusal_says_why(tmp_path):
    path = rows_graph(tmp_path, lambda g: g("MatMul", y := g.kept("x"), g("Transpose", y)))
    assert "NonZero" in kinds(counted(path, quirks.TRT10))
    with pytest.raises(trtconv.Error, match=r"(?s)NonZero.*because of layer 'n6' \(MatMul\).*two axes"):
        trtconv.build(path, tmp_path / "m.engine", "fp32", PROFILE)


def test_heavy_layers_get_only_the_real_rows_where_tensorrt_has_nonzero(tmp_path):
    path = rows_graph(tmp_path, lambda g: g("MatMul", g.kept("x"), np.ones((4, 1024))))
    small, large = ({"x": ((1, 4), (1, 4), (rows, 4))} for rows in (1000, 10**6))
    assert "NonZero" not in kinds(counted(path, quirks.TRT10, profiles=small))
    assert "NonZero" in kinds(counted(path, quirks.TRT10, profiles=large))
    assert "NonZero" not in kinds(counted(path, quirks.RTX, profiles=large))


def test_an_old_exporter_s_file_gets_a_count_and_its_portable_form_stays_standard(tmp_path):
    def function(g):
        """`x.masked_select(mask[:, None]).view(-1, 4)` in opset 11."""
        mask = g("Expand", g("Unsqueeze", g("Greater", g.column("x"), 0.0), axes=[1]), g("Shape", "x"))
        return g("Reshape", g("GatherND", "x", g.listed(mask)), [-1, 4])

    path = rows_graph(tmp_path, function, opset=11)
    assert_as_standard(counted(path), path, [table(1, -2, 3), table(-2)])
    for options, has_count in (
        ({}, False),
        ({"precision": "fp16"}, True),
        ({"precision": "fp32", "tensorrt8": True}, True),
    ):
        trtconv.convert(path, tmp_path / "out.onnx", **options)
        graph = onnx.load(tmp_path / "out.onnx").graph
        assert ("NonZero" not in {node.op_type for node in graph.node}) == has_count
        assert (f"{graph.output[0].name}__count" in {port.name for port in graph.output}) == has_count
    trtconv.build(path, tmp_path / "m.engine", "fp16", PROFILE, progress=False)


@pytest.mark.parametrize(("divisor", "is_refused"), [("z", True), ("cell", False)])
def test_tensorrt_8_is_refused_an_image_of_projected_points(divisor, is_refused, tmp_path):
    text = f"""g (float[9,1] x, float[9,1] z) => (float[4,1] y) {{
        u = Div(x, {divisor}) pixel = Cast<to=7>(u) ["depth"] y = ScatterND(image, pixel, z) }}"""
    path = graphs.write(tmp_path / "m.onnx", text, image=np.zeros((4, 1), np.float32), cell=np.float32(3))
    trtconv.convert(path, tmp_path / "later.onnx", precision="fp16")
    with pytest.raises(trtconv.Error, match=r"'depth'.*projected points") if is_refused else contextlib.nullcontext():
        trtconv.convert(path, tmp_path / "8.onnx", precision="fp16", tensorrt8=True)
