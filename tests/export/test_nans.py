"""NaN and infinity, on the CPU and in an engine."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as f

import trtconv
from samples import engines
from tests.export import judging
from tests.export.judging import FINITE_ONLY, RIGHT
from tests.export.programs import Program
from tests.support import row_programs
from tests.support.graphs import onnx_runtime
from trtconv_torch import export

INF, NAN = math.inf, math.nan
DEPTH = torch.rand(1, 2, 4, 6, generator=torch.Generator().manual_seed(0))
HOLED = DEPTH.clone()
HOLED[0, 1, [0, 3, 2], [1, 4, 5]], HOLED[0, 0, :2, :2] = NAN, -INF
WEIGHT = torch.eye(2).view(2, 2, 1, 1)


def extremes(x):
    cells = torch.arange(6).expand_as(x) // 2
    scattered = x.new_zeros(1, 2, 4, 3).scatter_reduce(3, cells, x, "amax", include_self=False)
    return [f.max_pool2d(x, 3, 2, 1), x.amax(2), *x.min(3), x.max(), x.argmax(2), x.clamp(x.min(), x.mean()), scattered]


def verdicts(path, **functions):
    feeds = {"holed": (HOLED,)}
    trials = [judging.Trial(name, each, (DEPTH,), feeds, None, name != "spectrum") for name, each in functions.items()]
    return {trial.name: verdict for trial, verdict in judging.judge(trials, path).items() if verdict.kind != RIGHT}


def test_on_the_cpu_a_nan_goes_where_it_does_in_pytorch(tmp_path):
    grid = torch.randn(1, 5, 5, 2)
    assert verdicts(
        tmp_path / "m.onnx",
        inputs=extremes,
        features=lambda x: extremes(f.conv2d(x, WEIGHT).relu()),
        indices=lambda x: f.max_pool2d(x, 2, return_indices=True),
        adaptive=lambda x: f.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        best=lambda x: f.conv2d(x, WEIGHT).topk(2)[0],
        no_batch=lambda x: f.max_pool2d(x[0], 2),
        unique=lambda x: x.round().unique(return_counts=True),
        counts=lambda x: ((x > 2).sum(3) / (x > 0).sum(3)).amax(2),
        image=lambda x: f.grid_sample(x, grid, padding_mode="border", align_corners=False),
        grid=lambda x: f.grid_sample(DEPTH, x.permute(0, 2, 3, 1), "nearest", align_corners=False),
        distances=lambda x: [torch.cdist(x[0, 1], DEPTH[0, 0], p) for p in (0, INF)],
        complex=lambda x: (z := torch.complex(x[0, 0], x[0, 1]), z + z.flip(0), z / (z.flip(1) * 1e30), z.mean(0)),
        large_sum=lambda x: ((x > 0.3).long() * (2**55 + 1) - 7).sum(3),
        spectrum=lambda x: torch.fft.rfft(x),
    ) == {"spectrum": judging.Verdict(FINITE_ONLY)}


def choices(_, x):
    masked = f.conv2d(x.nan_to_num(0, 0, 0), WEIGHT).masked_fill(x > 0.3, -INF).flatten(1)
    samples = f.grid_sample(DEPTH, x.permute(0, 2, 3, 1), "nearest", align_corners=False)
    cleared = f.max_pool2d(x.relu(), 2).nan_to_num(7, 8, 9)
    ranked = masked.sort(-1, True)[0].clamp(min=-1)
    return x.clamp(0.2, 0.8), x.maximum(x.flip(3)), x.sort(stable=True), ranked, samples, cleared


def _engines_graph(folder):
    export(Program(choices), DEPTH, folder / "m.onnx", input_names=["x"], check=False)
    trtconv.convert(folder / "m.onnx", folder / "engine.onnx", precision="fp32")
    return folder / "engine.onnx"


def _assert_as_in_pytorch(outputs):
    for got, want in zip(outputs, torch.utils._pytree.tree_leaves(choices(None, HOLED)), strict=True):
        np.testing.assert_allclose(got, want, 2e-3)


def test_an_engine_s_graph_relies_on_no_node_that_drops_a_nan(tmp_path):
    graph = onnx.load(_engines_graph(tmp_path)).graph
    makers = {name: node for node in graph.node for name in node.output}
    assert [makers[node.input[0]].op_type for node in graph.node if node.op_type == "TopK"] == ["Where"] * 2
    assert [makers[port.name].op_type for port in graph.output[:2]] == ["Where"] * 2
    _assert_as_in_pytorch(onnx_runtime(tmp_path / "engine.onnx", {"x": HOLED.numpy()}))
    trtconv.build(tmp_path / "m.onnx", tmp_path / "m.engine", "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_engine_keeps_a_nan_of_the_input(tmp_path, precision):
    export(Program(choices), DEPTH, tmp_path / "m.onnx", input_names=["x"], example=False)
    outputs = engines.run(engines.build(tmp_path / "m.onnx", precision), {"x": HOLED.numpy()})
    _assert_as_in_pytorch(outputs[name] for name in sorted(outputs))


def test_another_tool_s_topk_of_masked_scores_gets_finite_keys(tmp_path):
    g = row_programs.Graph()
    ranked = [g("TopK", scores, [3], outputs=2)[1] for scores in (g("Where", g("Less", "x", 0.0), -INF, "x"), "x")]
    path = g.save(tmp_path / "m.onnx", {"x": (row_programs.FLOAT, [2, 5])}, ranked)
    trtconv.convert(path, tmp_path / "engine.onnx", precision="fp16")
    assert [node.op_type for node in onnx.load(tmp_path / "engine.onnx").graph.node].count("IsNaN") == 1


def test_a_network_s_own_features_cost_an_engine_nothing(tmp_path):
    export(nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.MaxPool2d(2)), DEPTH, tmp_path / "m.onnx", check=False)
    trtconv.convert(tmp_path / "m.onnx", tmp_path / "engine.onnx", precision="fp32")
    assert [node.op_type for node in onnx.load(tmp_path / "engine.onnx").graph.node] == ["Conv", "Relu", "MaxPool"]
