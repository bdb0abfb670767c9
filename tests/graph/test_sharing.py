"""The passes that let layers share their work: groups, one order for a map, and one fill for a chain."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch

import trtconv_torch
from samples.ceasc import model as ceasc
from samples.centerpoint import scene
from tests.support import graphs
from tests.support.sparse_models import ROWS
from trtconv import converter
from trtconv.graph import edit, pipeline
from trtconv.graph.fusing import sharing
from trtconv.graph.fusing.grouping import group_layers
from trtconv.graph.nodes import get_input, our_nodes, own_attributes
from trtconv.operators.groups import GROUP
from trtconv.operators.masked import MASKED_CONV
from trtconv.operators.sparse import SPARSE_CONV
from trtconv_torch import SparseTensor, ops


def prepared(path, precision="fp16", **settings):
    """Before its layers are joined."""
    model, passes = (
        converter.load_converted(path),
        pipeline.engine_passes(pipeline.Settings(precision, **settings), False),
    )
    pipeline.run(model, itertools.takewhile(lambda step: step is not group_layers, passes))
    return model


def groups_of(model):
    group_layers(model)
    seen = set()
    for node in model.graph:
        assert all(producer in seen for producer in node.predecessors())
        seen.add(node)
    found = [edit.attributes_of(node) for node in model.graph if node.op_type == GROUP.node_type]
    return collections.Counter((group["operator"].removeprefix("Trtconv"), group["members"]) for group in found)


def test_a_head_has_one_launch_for_each_depth_and_fills_once(tmp_path):
    model = prepared(ceasc.sample(128, [(9, 12), (5, 6), (3, 3)]).export(tmp_path))
    layers = [edit.attributes_of(node) for node, _ in our_nodes(model, MASKED_CONV)]
    assert collections.Counter(layer.get("fills", 1) for layer in layers) == {0: 18, 1: 12}
    small = {("Conv", 6): 1, ("ActivePixels", 6): 1, ("GroupStatistics", 6): 1}
    assert groups_of(model) == {("MaskedConv", 6): 4, ("MaskedConv", 3): 2, **small}


class Backbone(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(64, 16), *[(64, 64)] * 4, (32, 64), (32, 32)]
        self.weights = torch.nn.ParameterList(torch.randn(columns, 3, 3, 3, width) for columns, width in shapes)

    def forward(self, features, indices):
        x = SparseTensor(features, indices, scene.GRID)
        for number, weight in enumerate(self.weights):
            x = ops.sparse_conv(x, weight, stride=2, padding=1) if number == 5 else ops.submanifold_conv(x, weight)
        return x.features


def test_a_level_has_one_table_and_wide_layers_one_order(tmp_path):
    indices = torch.from_numpy(scene.voxels(sweeps=1)[:300])
    trtconv_torch.export(Backbone(), (torch.randn(300, 16), indices), tmp_path / "m.onnx", ROWS)
    small, model = (
        prepared(tmp_path / "m.onnx", profiles={"features": ((rows, 16),) * 3, "indices": ((rows, 4),) * 3})
        for rows in (300, 90_000)
    )
    assert not any(node.op_type == "TrtconvSparseOrder" for node in small.graph)
    assert [node.attributes.get_int("usual_rows") for node, _ in our_nodes(model, SPARSE_CONV)] == [90_000] * 5 + [
        30_000
    ] * 2
    (order,) = (node for node in model.graph if node.op_type == "TrtconvSparseOrder")
    assert [node.op_type for node in order.outputs[0].consumers()] == ["TrtconvSparseConv"] * 5
    assert groups_of(model) == {("SparseMap", 2): 1}


def test_layers_that_depend_on_each_other_stay_apart(tmp_path):
    """Also where the only way from one to the other leads through a branch."""
    text = """g (float[1,64,4,4] x, float[1,18,4,4] o, bool taken) => (float[1,64,4,4] y, float[1,64,4,4] z) {
        a = DeformConv<pads=[1,1,1,1]>(x, w, o)
        b = If<then_branch = t () => (float[1,64,4,4] p) { p = Abs(a) },
               else_branch = e () => (float[1,64,4,4] q) { q = Neg(x) }>(taken)
        y = DeformConv<pads=[1,1,1,1]>(b, w, o)
        n = Neg(x)
        z = DeformConv<pads=[1,1,1,1]>(n, w, o)
    }"""
    model = prepared(graphs.write(tmp_path / "m.onnx", text, w=(64, 64, 3, 3)))
    assert groups_of(model) == {("DeformConv", 2): 1}
    assert [node.op_type for node in model.graph].count("TrtconvDeformConv") == 1


def random_chain(pick):
    """A layer may differ from the one before in what decides its inactive pixels, or have other readers."""
    lines, outputs = [f"pixels{i}, count{i} = trtconv.TrtconvActivePixels(mask{i})" for i in range(2)], ["x8"]
    for number in range(8):
        mask, fill, residual, weight = (
            usual if pick.random() < 0.9 else other for usual, other in [(0, 1), (0.5, 0.0), ("r", "x0"), ("w3", "w5")]
        )
        attributes = f'pads={[int(weight[1]) // 2] * 4}, fill={fill}, activation="relu"'
        inputs = f'x{number}, pixels{mask}, count{mask}, {weight}, "", "", {residual}'
        lines.append(f"x{number + 1} = trtconv.TrtconvMaskedConv<{attributes}>({inputs})")
        outputs += [f"x{number}"] if number and pick.random() < 0.1 else []
    maps, masks = (
        ", ".join(f"{kind} {name}" for name in names)
        for kind, names in [("float[1,4,6,7]", ["x0", "r"]), ("int32[1,1,6,7]", ["mask0", "mask1"])]
    )
    return f"g ({maps}, {masks}) => ({', '.join(f'float[1,4,6,7] {name}' for name in outputs)}) {{ {' '.join(lines)} }}"


def run_with_poison(model, inputs):
    """The layers by their reference, with NaN wherever one does not fill."""
    values = {value: torch.from_numpy(inputs[value.name]) for value in model.graph.inputs}
    values |= {value: torch.tensor(edit.constant(value)) for value in model.graph.initializers.values()}
    for node, operator in our_nodes(model):
        given = {port.name: values.get(get_input(node, port.name)) for port in operator.inputs}
        found = getattr(torch.ops.trtconv, operator.name)(**given, **own_attributes(node))
        if operator is MASKED_CONV and not own_attributes(node)["fills"]:
            found.flatten(2)[:, :, given["pixels"].flatten()[int(given["count"]) :].long()] = torch.nan
        values |= dict(zip(node.outputs, found if isinstance(found, tuple) else [found], strict=True))
    return [values[value].numpy() for value in model.graph.outputs]


@pytest.mark.parametrize("seed", range(20))
def test_nothing_reads_a_pixel_that_was_not_filled(seed, tmp_path):
    weights = {name: array / 6 for name, array in graphs.random_arrays(w3=(4, 4, 3, 3), w5=(4, 4, 5, 5)).items()}
    model = converter.load_converted(graphs.write(tmp_path / "m.onnx", random_chain(random.Random(seed)), **weights))
    inputs = graphs.inputs_for(tmp_path / "m.onnx")
    inputs |= {name: (inputs[name] > 0).astype(np.int32) for name in ("mask0", "mask1")}
    want = run_with_poison(model, inputs)
    sharing.fill_once(model)
    graphs.assert_same(run_with_poison(model, inputs), want, 0)
