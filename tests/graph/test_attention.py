"""Deformable attention in files: other tools' nodes, and the form with GridSample."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import trtconv
from benchmarks.grid_attention import attention_by_grid, locations_from
from tests.support import graphs
from tests.support.graphs import assert_same, ours

SIZES, HEADS, CHANNELS, QUERIES = [(6, 5), (3, 4)], 2, 8, 7
TOKENS = sum(height * width for height, width in SIZES)


def converted(path, **options):
    trtconv.convert(path, path.with_name("converted.onnx"), **options)
    return path.with_name("converted.onnx")


def attention_nodes(path):
    return [node for node in onnx.load(path).graph.node if node.op_type == "TrtconvDeformAttention"]


def with_node(path, op_type, order, **inputs):
    ports = ", ".join(f"float[batch, {', '.join(map(str, x.shape[1:]))}] {name}" for name, x in inputs.items())
    text = f"g ({ports}) => (float y) {{ y = other.{op_type}({order}) }}"
    return graphs.write(path, text, 17, sizes=np.int32(SIZES), starts=np.int32([0, 30]))


@pytest.mark.parametrize(
    ("op_type", "order", "rank"),
    [
        ("MMCVMultiScaleDeformableAttention", "value, sizes, starts, locations, weights", 3),
        ("MultiscaleDeformableAttnPlugin_TRT", "value, sizes, starts, locations, weights", 4),
        ("MSDAPlugin", "value, sizes, starts, locations, weights", 4),
        ("MultiScaleDeformableAttnTRT", "value, sizes, locations, weights", 4),
    ],
)
def test_a_node_with_locations(op_type, order, rank, tmp_path):
    value, points = torch.randn(3, TOKENS, HEADS, CHANNELS), (3, QUERIES, HEADS, 2, 3)
    inputs = dict(value=value, locations=1.4 * torch.rand(*points, 2) - 0.2, weights=torch.randn(points))
    want = attention_by_grid(value, SIZES, inputs["locations"].flatten(3, 4), inputs["weights"].flatten(3), [3, 3])
    want = [(want if rank == 3 else want.unflatten(2, (HEADS, -1))).numpy()]
    path = with_node(tmp_path / "theirs.onnx", op_type, order, **inputs)
    assert len(attention_nodes(converted(path))) == 1
    assert_same(ours(converted(path), inputs), want)
    assert_same(graphs.onnx_runtime(converted(path, standard=True), {k: x.numpy() for k, x in inputs.items()}), want)


@pytest.mark.parametrize("anchors", [1, 2, 4])
def test_bevformer_s_node_with_anchors(anchors, tmp_path):
    value, reference = torch.randn(2, TOKENS, HEADS, CHANNELS), torch.rand(2, QUERIES, 1, 2 * anchors)
    offsets, logits = torch.randn(2, QUERIES, HEADS, 16), torch.randn(2, QUERIES, HEADS, 8)
    steps = offsets.view(2, QUERIES, HEADS, 2, -1, anchors, 2) / torch.tensor(SIZES).flip(1).view(2, 1, 1, 2)
    locations = (reference.view(2, QUERIES, 1, 1, 1, anchors, 2) + steps).flatten(3, 5)
    inputs = dict(value=value, reference=reference, offsets=offsets, logits=logits)
    path = with_node(
        tmp_path / "m.onnx", "MultiScaleDeformableAttnTRT", "value, sizes, reference, offsets, logits", **inputs
    )
    want = attention_by_grid(value, SIZES, locations, logits.softmax(3), [4, 4]).unflatten(2, (HEADS, -1))
    assert_same(ours(path, inputs), [want.numpy()])


class WrittenOut(nn.Module):
    def __init__(self, points, change=""):
        super().__init__()
        self.points, self.change = points, change

    def forward(self, value, reference, offsets, logits):
        batch, change = value.shape[0], self.change
        levels = value.split([height * width for height, width in SIZES], 1)
        if reference.shape[3] == 2:
            scale = torch.tensor(
                [size[::-1] for size, count in zip(SIZES, self.points, strict=True) for _ in range(count)]
            )
            locations = reference[:, :, None] + offsets / scale
        else:
            scale = torch.tensor([[1 / count] for count in self.points for _ in range(count)])
            locations = reference[:, :, None, :, :2] + offsets * scale * reference[:, :, None, :, 2:] * 0.5
        grids = 2 * (locations.flip(4) if change == "axes" else locations) - 1
        grids = (
            grids.reshape(batch * HEADS, QUERIES, -1, 2) if change == "grids" else grids.transpose(1, 2).flatten(0, 1)
        )
        samples = [
            functional.grid_sample(
                level.flatten(2).transpose(1, 2).reshape(batch * HEADS, CHANNELS, *size),
                grid,
                mode="nearest" if change == "nearest" else "bilinear",
                padding_mode="border" if change == "border" else "zeros",
                align_corners=change == "corners",
            )
            for level, size, grid in zip(levels, SIZES, grids.split(self.points, 2), strict=True)
        ]
        weights = logits.softmax(2 if change == "softmax" else 3)
        weights = (weights if change == "weights" else weights.transpose(1, 2)).reshape(batch * HEADS, 1, QUERIES, -1)
        sums = (torch.cat(samples[::-1] if change == "order" else samples, 3) * weights).sum(-1)
        return sums.reshape(batch, HEADS * CHANNELS, QUERIES).transpose(1, 2)


def written_out(model, width, path):
    """Gives inputs of another batch."""

    def inputs(batch):
        shape = (batch, QUERIES, HEADS, sum(model.points))
        value, reference = torch.randn(batch, TOKENS, HEADS, CHANNELS), torch.rand(batch, QUERIES, 1, width)
        return dict(value=value, reference=reference, offsets=2 * torch.randn(*shape, 2), logits=torch.randn(shape))

    names = list(inputs(1))
    axes = {name: {0: "batch"} for name in names}
    torch.onnx.export(
        model, tuple(inputs(2).values()), path, input_names=names, dynamic_axes=axes, opset_version=16, dynamo=False
    )
    return inputs(3)


@pytest.mark.parametrize(("points", "width"), list(itertools.product([[3, 3], [2, 5]], [2, 4])))
def test_the_written_out_form_becomes_one_node_with_its_softmax_and_reference(points, width, tmp_path):
    inputs = written_out(WrittenOut(points), width, tmp_path / "theirs.onnx")
    path = converted(tmp_path / "theirs.onnx")
    (node,) = attention_nodes(path)
    assert {"offsets", "logits"} <= set(node.input)
    locations = locations_from(inputs["reference"], inputs["offsets"], SIZES, points)
    want = attention_by_grid(inputs["value"], SIZES, locations, inputs["logits"].softmax(3), points)
    assert_same(ours(path, inputs), [want.numpy()])


@pytest.mark.parametrize("change", ["axes", "grids", "nearest", "border", "corners", "softmax", "weights", "order"])
def test_what_only_looks_like_it_keeps_its_result(change, tmp_path):
    model = WrittenOut([3, 3], change)
    inputs = written_out(model, 4, tmp_path / "theirs.onnx")
    assert_same(ours(tmp_path / "theirs.onnx", inputs), [model(**inputs).numpy()])
