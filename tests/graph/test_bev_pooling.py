"""Products that are summed into cells, as an engine gets them, against NumPy and ONNX Runtime."""

import os
import random

import numpy as np
import pytest

import trtconv
from tests.support import lifting
from tests.support.graphs import assert_same, onnx_runtime
from tests.support.lifting import CELLS, CHANNELS, POINTS, PORTS
from tests.support.row_programs import FLOAT, INT32, INT64, Graph
from trtconv.graph import edit, nodes
from trtconv.runtime.cpu import CpuModel

POOL, SCATTER = "TrtconvBevPool", "TrtconvScatterRows"
ROUNDS = int(os.environ.get("TRTCONV_FUZZ_ROUNDS", 20))


def as_engine(g, outputs, path, ports, *frames):
    """Holds it against ONNX Runtime, and counts its nodes."""
    model, kinds = lifting.pooled(g.save(path / "m.onnx", ports, outputs))
    for feeds in frames:
        assert_same(list(CpuModel(model)(feeds).values())[: len(outputs)], onnx_runtime(path / "m.onnx", feeds))
    return kinds


def test_a_calibration_that_is_an_input(tmp_path):
    g, ports = Graph(), PORTS | {"cells": (INT32, [POINTS])}
    frames = [lifting.frame() | {"cells": cells} for cells in (lifting.calibration(), np.full(POINTS, -1, np.int32))]
    kinds = as_engine(g, [lifting.splatted(g, lifting.lifted(g), "cells")], tmp_path, ports, *frames)
    assert (kinds[POOL], kinds["Mul"], kinds["NonZero"]) == (1, 0, 0)
    trtconv.build(tmp_path / "m.onnx", tmp_path / "m.engine", "fp16", progress=False)


def test_a_fixed_calibration_gives_sorted_tables_however_large(tmp_path):
    """Its mask is too large for the folding that every file gets."""
    g, pixels = Graph(), 30_000
    cells = g("Cast", g("Mod", g("Range", 0, 10 * pixels, 1), 4001), to=INT32)
    ports = {name: (FLOAT, [*shape[:3], pixels]) for name, (_, shape) in PORTS.items()}
    model, kinds = lifting.pooled(g.save(tmp_path / "m.onnx", ports, [lifting.splatted(g, lifting.lifted(g), cells)]))
    assert kinds.keys() <= {POOL, "Reshape", "Transpose", "Identity"}
    ((layer, _),), cells = nodes.our_nodes(model), np.arange(10 * pixels) % 4001
    assert nodes.own_attributes(layer)["is_sorted"]
    assert edit.constant(nodes.get_input(layer, "cells")).tolist() == sorted(cells[cells < CELLS])
    frame = {name: np.random.default_rng(0).random(shape, np.float32) for name, (_, shape) in ports.items()}
    assert_same(list(CpuModel(model)(frame).values()), [lifting.by_numpy(**frame, cells=cells)])


def moved_at_random(g, x, shape, rng):
    """Any step that moves elements, which may also tear the rows apart."""
    axis, rank = rng.randrange(len(shape)), len(shape)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    picks = np.array([rng.randrange(-size, size) for _ in range(4)])
    order, mask = rng.sample(range(rank), rank), np.arange(size).reshape(-1, *[1] * len(after)) % 3 == 0
    steps = [
        lambda: (g("Transpose", x, perm=order), [shape[i] for i in order]),
        lambda: (g("Reshape", x, new := [*before, int(np.prod(shape[axis : axis + 2])), *after[1:]]), new),
        lambda: (g("Reshape", x, new := [shape[i] for i in order] if rng.random() < 0.3 else shape), new),
        lambda: (g("Gather", x, picks.reshape(2, 2), axis=axis - rank), [*before, 2, 2, *after]),
        lambda: (g("Gather", x, picks, axis=axis), [*before, 4, *after]),
        lambda: (g("GatherND", x, np.zeros((3, 1), np.int64) - 1), [3, *shape[1:]]),
        lambda: (g("Slice", x, [0], [size], [axis], [2]), [*before, (size + 1) // 2, *after]),
        lambda: (g("Expand", g("Unsqueeze", x, [axis]), new := [*before, 2, size, *after]), new),
        lambda: (g("Mul", x, np.linspace(1, 2, size).reshape(-1, *[1] * len(after))), shape),
        lambda: (g("Mul", 0.5, x), shape),
        lambda: (g("Where", mask, *rng.sample([x, rng.choice([0.0, 0.0, 1.0])], 2)), shape),
    ]
    return rng.choice(steps[: 3 if rank > 5 else None])()


def test_random_steps_between_the_product_and_the_sum(tmp_path):
    rng, fused = random.Random(int(os.environ.get("TRTCONV_FUZZ_SEED", 0))), 0
    ports = {"depth": (FLOAT, [4, 1, 3]), "features": (FLOAT, [2, 1, 4, 3])}  # Equal sizes invite a wrong axis.
    frame = {name: np.random.default_rng(0).random(shape, np.float32) for name, (_, shape) in ports.items()}
    for _ in range(ROUNDS):
        g = Graph()
        x, shape = g("Mul", *rng.sample(list(ports), 2)), [2, 4, 4, 3]
        for _ in range(rng.randrange(5)):
            x, shape = moved_at_random(g, x, shape, rng)
        last = rng.randrange(len(shape))
        rows = g("Transpose", x, perm=sorted(range(len(shape)), key=lambda axis: axis == last))
        places = np.array([[rng.randrange(-5, 5)] for _ in range(np.prod(shape) // shape[last])])
        base = np.full((5, shape[last]), rng.choice([0.0, 1.5]))
        sums = g("ScatterND", base, places, g("Reshape", rows, [-1, shape[last]]), reduction="add")
        fused += as_engine(g, [sums], tmp_path, ports, frame)[POOL]
    assert ROUNDS / 5 < fused < ROUNDS


@pytest.mark.parametrize(("equation", "fused"), [("ndp,ncp->npdc", 1), ("ndp,ncq->npdc", 0)])
def test_an_einsum_whose_masked_rows_hold_nan(equation, fused, tmp_path):
    g, frame, cells = Graph(), lifting.frame(), lifting.calibration().astype(np.int64)[:, None] % CELLS
    rows = g("Einsum", g("Squeeze", "depth", [1]), g("Squeeze", "features", [2]), equation=equation)
    rows = g("Where", np.arange(POINTS)[:, None] < 9, 0.0, g("Reshape", rows, [-1, CHANNELS]))
    frame["depth"][0, 0, 0, 0] = np.nan
    sums = g("ScatterND", np.zeros((CELLS, CHANNELS)), cells, rows, reduction="add")
    assert as_engine(g, [sums], tmp_path, PORTS, frame)[POOL] == fused


def test_a_dynamic_batch_and_image_size(tmp_path):
    g = Graph()
    ports = {"depth": (FLOAT, ["n", 1, 5, "w"]), "features": (FLOAT, ["n", CHANNELS, 1, "w"]), "cells": (INT64, ["p"])}
    base = g.filled(g("Mul", g.rows("depth"), [3]), CHANNELS)
    sums = g("ScatterND", base, g("Unsqueeze", "cells", [1]), lifting.lifted(g), reduction="add")
    frames = [
        {name: each[:n, ..., :w] for name, each in lifting.frame().items()} | {"cells": np.arange(n * 5 * w) % (3 * n)}
        for n, w in ((1, 4), (2, 21))
    ]
    assert as_engine(g, [sums], tmp_path, ports, *frames)[POOL] == 1


@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_an_index_that_is_repeated_for_each_channel_sends_whole_rows(reduction, is_constant, tmp_path):
    """Channels first, with an index for each camera."""
    g, cells = Graph(), lifting.calibration().reshape(2, 1, -1).astype(np.int64) % CELLS - 3
    index = g("Expand", cells if is_constant else "cells", [1, CHANNELS, 1])
    rows = g("Reshape", g("Mul", "depth", "features"), [0, 0, -1])
    sums = g("ScatterElements", np.zeros((2, CHANNELS, CELLS)), index, rows, axis=-1, reduction=reduction)
    kinds = as_engine(g, [sums], tmp_path, PORTS | {"cells": (INT64, cells.shape)}, lifting.frame() | {"cells": cells})
    assert (kinds[POOL], kinds[SCATTER]) == ((1, 0) if reduction == "add" else (0, 1))


def cumsum_trick(g, ends, targets, first=1, fill=0.0, **options):
    sums = g("Gather", g("CumSum", lifting.lifted(g), 0, **options), ends)
    head, later, earlier = (g("Slice", sums, [a], [b], [0]) for a, b in ((0, first), (first, 2**31), (0, -first)))
    places = g("Unsqueeze", g("Gather", targets, ends), [1])
    return g("ScatterND", np.full((CELLS, CHANNELS), fill), places, g("Concat", head, g("Sub", later, earlier), axis=0))


def test_the_cumsum_trick_with_rows_after_the_last_run_and_two_runs_for_one_cell(tmp_path):
    g, marks, targets = Graph(), np.arange(POINTS, dtype=np.int32) % 23 // 22, np.arange(POINTS) % 7
    ends = (g.listed(g("Greater", each, np.int32(0))) for each in (marks, "marks"))
    outputs = [cumsum_trick(g, g("Reshape", each, [-1]), targets) for each in ends]
    frames = [lifting.frame() | {"marks": each} for each in (np.roll(marks, 5), marks * 0)]
    kinds = as_engine(g, outputs, tmp_path, PORTS | {"marks": (INT32, [POINTS])}, *frames)
    assert (kinds[POOL], kinds["CumSum"]) == (2, 1)  # That of the marks.


@pytest.mark.parametrize(
    "change", [{"first": 2}, {"fill": 1.0}, {"exclusive": 1}, {"reverse": 1}, {"ends": [9, 3, 40]}, {"ends": [-9, 40]}]
)
def test_near_misses_of_the_cumsum_trick_stay(change, tmp_path):
    g = Graph()
    sums = cumsum_trick(g, **{"ends": [3, 9, 40], "targets": np.arange(POINTS) % CELLS} | change)
    assert as_engine(g, [sums], tmp_path, PORTS, lifting.frame())["CumSum"] == 1


@pytest.mark.parametrize("is_selected", [False, True])
def test_the_last_of_the_points_that_meet_in_a_pixel_is_written(is_selected, tmp_path):
    g, x = Graph(), np.random.default_rng(0).standard_normal((200, 4), np.float32)
    points = g("Reshape", g.kept("x"), [-1, 4]) if is_selected else "x"
    pixels = g("Min", g("Cast", g("Abs", g("Slice", points, [0], [2], [1])), to=INT64), 2)
    image = g("ScatterND", np.zeros((3, 3)), pixels, g.column(points, 3))
    kinds = as_engine(g, [image], tmp_path, {"x": (FLOAT, ["n", 4])}, {"x": x})
    assert (kinds[SCATTER], kinds["ScatterND"]) == (1, 0)


def test_a_mask_that_is_shorter_than_the_running_sum_is_no_cumsum_trick(tmp_path):
    g, marks = Graph(), np.arange(POINTS - 1, dtype=np.int32) % 23 // 22
    sums = cumsum_trick(g, g("Reshape", g.listed(g("Greater", "marks", np.int32(0))), [-1]), np.arange(POINTS) % CELLS)
    assert not as_engine(
        g, [sums], tmp_path, PORTS | {"marks": (INT32, marks.shape)}, lifting.frame() | {"marks": marks}
    )[POOL]
