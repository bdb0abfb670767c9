"""A stage with Point Transformer V3's idioms, which the exporter is told is a version of it."""

import collections

import onnx
import pytest
import torch

import trtconv
import trtconv_torch
from benchmarks import point_transformer
from benchmarks.point_transformer import ORDERS, SerializedAttention, Stage, code_of, scan
from samples.demo import TOLERANCES, Sample
from tests.support import forks, row_programs
from tests.support.replay import replay
from trtconv.graph.lowering import quirks
from trtconv.runtime.cpu import CpuModel
from trtconv_torch import ops


@pytest.fixture(autouse=True)
def _known(monkeypatch):
    forks.vouch(monkeypatch, *point_transformer.REPLACED)


@pytest.mark.parametrize("depth", [1, 4, 11, 16])
def test_codes_have_the_depth_of_the_largest_coordinate(depth):
    cells = torch.randint(2**depth, (99, 3)).index_fill(0, torch.tensor(0), 2**depth - 1)
    assert torch.equal(ops.space_filling_codes(cells, ORDERS), torch.stack([code_of(cells, depth, x) for x in ORDERS]))
    with pytest.raises(trtconv.Error, match="at most 16 bits"):
        ops.space_filling_codes(cells << 17 - depth)


def test_the_hilbert_curve_goes_from_each_cell_to_a_neighbour():
    cells = torch.ones(8, 8, 8).nonzero()
    (codes,) = ops.space_filling_codes(cells, ["hilbert"])
    assert sorted(codes.tolist()) == list(range(512))
    assert (cells[codes.argsort()].diff(dim=0).abs().sum(1) == 1).all()


def test_it_exports_for_clouds_smaller_and_larger_than_a_patch(tmp_path):
    sample, path = Sample("stage", Stage(16, 32, ("z", "z-trans")).eval(), scan(200, 90, 190)), tmp_path / "m.onnx"
    report = trtconv_torch.export(sample.model, sample.inputs, path, dict.fromkeys(("features", "cells"), (0,)))
    assert {"Point.__init__, Point.serialization", "SerializedAttention", "SerializedPooling"} == {
        *report.replaced.values()
    }
    assert (report.uncompared, report.limits) == ({}, ())
    assert collections.Counter(node.op_type for node in onnx.load(path).graph.node)["TrtconvPatchAttention"] == 2
    far, tiny = scan(300, 200, 299), scan(20, 1, 2)
    far["cells"] += 65_000
    tiny["cells"] *= 0
    without_int64 = CpuModel(row_programs.counted(path, quirks.TRT8, poison=0))
    for inputs in (scan(500, 64, 481), scan(100, 7, 80), far, tiny):
        assert sample.error(without_int64({name: x.numpy() for name, x in inputs.items()}), inputs) < TOLERANCES["fp32"]
    with pytest.raises(trtconv.Error, match=r"2\^16"):
        without_int64({name: x.numpy() for name, x in (far | {"cells": far["cells"] * 2}).items()})
    shapes = {name: [(rows, width) for rows in (1, 999, 200_000)] for name, width in (("features", 6), ("cells", 3))}
    trtconv.build(path, tmp_path / "m.engine", "fp16", shapes, progress=False)


def test_a_layer_that_differs_from_its_stand_in_is_refused(monkeypatch, tmp_path):
    forks.edit(monkeypatch, SerializedAttention.forward, "q * self.scale", "q", tmp_path / "fork.py")
    forks.vouch(monkeypatch, SerializedAttention.forward)
    with pytest.raises(trtconv.Error, match="SerializedAttention computes something else"):
        trtconv_torch.export(Stage(16, 32, ("z",)), scan(50), tmp_path / "m.onnx")


def test_random_orders_are_refused(tmp_path):
    model = Stage(16, 32, ("z", "z-trans"))
    model.down.shuffle_orders = True
    with pytest.raises(trtconv.Error, match="Set `shuffle_orders` to False"):
        trtconv_torch.export(model, scan(50), tmp_path / "m.onnx")


@pytest.mark.gpu
def test_one_graph_serves_clouds_of_every_size(tmp_path):
    sample = Sample("stage", Stage().eval(), scan(100_000))
    path = sample.export(tmp_path, check=False)
    batches = [sample.inputs | {"offset": torch.tensor([rows], dtype=torch.int32)} for rows in (100_000, 1, 500)]
    for precision, tolerance in TOLERANCES.items():
        assert max(map(sample.error, replay(sample.build(path, precision), batches), batches)) < tolerance
