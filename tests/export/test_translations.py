"""Each case that PyTorch's own translation to ONNX gets wrong, held against PyTorch on the values that show it."""

import math
from collections import Counter
from functools import partial

import onnx
import pytest
import torch
from torch.nn import functional as f
from torchvision.transforms.functional import rotate

import trtconv
from tests.export import judging
from tests.export.judging import RIGHT
from tests.export.own_samples import at_sizes, on
from tests.export.programs import Program
from tests.support.graphs import assert_same, onnx_runtime, ours
from trtconv import limits
from trtconv.onnx_files.model_file import load_model
from trtconv_torch import export

INF, NAN = math.inf, math.nan
EDGES = torch.tensor([-INF, -200, -7.5, -1, -1e-8, -0.0, 0, 1e-8, 0.1, 1, 2.5, 200, INF, NAN])
KEYS = torch.tensor([40 * 1440 * 1440 + 1439, -(2**24) - 3, 2**55 + 1, -7, 7, 1440, -1440, 3])


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def each_of(*tensors, **functions):
    return [on(name, function, *tensors) for name, function in functions.items()]


def arithmetic():
    ranges = (0, 0.3, 0.1), (1, 1.3, 0.1), (-5, 5, 1e-3)
    yield from each_of(
        EDGES[:, None],
        EDGES,
        atan2=lambda y, x: (torch.atan2(y, x), y.arctan2(x), torch.complex(y, x).angle()),
        signs=lambda a, b: (a.sign(), a.angle(), a.copysign(b[:-1]), a.fmax(b), a.fmin(b), a.hypot(b)),
        clamp=lambda a, b: (a.clamp(min=0), a.clamp(max=1), a.clamp_min(0.1), a.clamp_max(b[3])),
        logsigmoid=lambda a, b: (f.logsigmoid(a), a.logit(), a.logit(1e-3), torch.xlogy(a, b)),
        logaddexp=lambda a, b: (a.logaddexp(b), a.logaddexp2(b), b[1:-2].logcumsumexp(0)),
        near_zero=lambda a, b: ((a / 8).log1p() / a, (b / 8).expm1() / b),
        floor_division=lambda a, b: (a // b, 12 // b, a.div(0.1, rounding_mode="floor")),
        remainder=lambda a, b: (a % b, a % 0.1, 3 % b),
        arange=lambda a, b: [b[6] + torch.arange(*bounds) for bounds in ranges],
        window=lambda a, b: b * torch.hamming_window(len(b)),
        beta=lambda a, b: (b.addmm(a[7:9].T, b.expand(2, -1).sign(), beta=0), b.addmv(a.sign(), b[9:10], beta=0)),
        halves=lambda a, b: (a.half().abs(), b[2:-3].half().sum(), b[2:-3].half().cumsum(0)),
        certain_draw=lambda a, b: torch.bernoulli((b > 0).float()),
    )
    yield from each_of(
        KEYS[:, None],
        KEYS,
        division=lambda a, b: [a.div(c, rounding_mode=mode) for c in (b, 1440) for mode in ("floor", "trunc")],
        remainder=lambda a, b: (a % b, a.fmod(b)),
        of_floats=lambda a, b: (0.5 - b[3:], b.relu(), b.floor(), b.isnan()),
        shifts=lambda a, b: (a << 3, a >> 5, a << b % 67, a >> b % 67, a >> 63, a.byte() << 7),
        narrow=lambda a, b: (-b.byte(), b.byte() ** 2, f.pixel_shuffle(a.view(4, 2, 1), 2)),
        masks=lambda a, b: ((a > 0) + (b > 0), (a > b).max(0), (a > 0).logical_and(b)),
    )


def indexing():
    return each_of(
        written(torch.randn(4, 5).round(), (3, 3), NAN),
        copy=lambda x: (x.clone().copy_(x[0]), written(x, slice(1, 3), x[0, 0]), rotate(x[None, :3], 17.0)),
        diagonal=lambda x: (x.diagonal(1), x.diagonal_scatter(x[:, 0], 1), x.clone().fill_diagonal_(3)),
        pad=lambda x: [f.pad(x, (-2, 2), mode) for mode in ("reflect", "replicate", "circular")],
        cat=lambda x: torch.cat([x.new_empty(0), x, x], 1),
        squeeze=lambda x: (x.squeeze(1), x.squeeze((0, 1))),
        scans=lambda x: (x.cummax(1), x.cummin(0), x.cumprod(1)),
        all_axes=lambda x: (x[:3].amax(), x[:3].argmax(keepdim=True), x[:3].norm(keepdim=True)),
        variance=lambda x: x[:2].var(0, correction=3),
        stable_sort=lambda x: x[:3].sort(stable=True, descending=True),
        search=lambda x: [torch.searchsorted(x[0].sort()[0], x, right=right) for right in (False, True)],
        repeats=lambda x: x.repeat_interleave(torch.tensor([2, 0, 1, 3]), 0, output_size=6),
    )


def scatters_and_masks():
    def scatter(reduce, x, index):
        zeros = torch.zeros_like(x)
        both = [zeros.clone().scatter_reduce_(0, index, x, reduce, include_self=each) for each in (False, True)]
        return *both, zeros.index_reduce(0, index, x, reduce, include_self=False)

    same = torch.tensor([1, 1, 1, 3])
    yield on("mean of integers", partial(scatter, "mean"), torch.tensor([-10, -20, -61, 7]), same)
    for reduce in ("amax", "amin"):
        yield on(reduce, partial(scatter, reduce), torch.tensor([-INF, -INF, -INF, INF]), same)
    yield from each_of(
        torch.randn(4, 5),
        torch.tensor([True, False, True, False]),
        same,
        larger_source=lambda x, m, i: (x.scatter_add(0, i[:, None], x), x.scatter(1, i[None, 2:], x)),
        halves=lambda x, m, i: (x.half().index_add(0, i, x.half()), x.half().scatter_add(0, i[:, None], x.half())),
        mask_and_index=lambda x, m, i: (x[m, i[3:]], written(x, (m, i[3:]), x[0, :1]), x[i.int()]),
        later_mask=lambda x, m, i: written(x.T, (slice(None), m), x.T[:, m] * 2),
        none_chosen=lambda x, m, i: [getattr(x[i > 5], name)() for name in ("any", "all", "mean", "sum")],
        masked_select=lambda x, m, i: (x.masked_select(m[:, None]), i.int().unique()),
    )


def layers():
    attend, halves = f.scaled_dot_product_attention, torch.randint(-12, 13, (1, 9, 9, 2)) / 4
    yield from each_of(
        torch.randn(1, 2, 4, 8),
        written(torch.rand(4, 4) > 0.3, 3, False),
        masked_row=lambda x, keep: [attend(y, 2 * y, y, keep) for y in (x, x[0], x[0, 0], x[None])],
        row_of_infinities=lambda x, keep: attend(x, 2 * x, x, x[0, 0, :, :4].where(keep, -INF), scale=-0.5),
    )
    yield from each_of(
        torch.randn(1, 2, 4, 8),
        divisor=lambda x: f.avg_pool2d(x, 3, 2, 1, True, divisor_override=2),
        one_number=lambda x: (f.max_pool2d(x, (2,)), f.conv2d(x, x[..., :2, :2], None, (2,), (1,)), f.unfold(x[0], 2)),
        output_padding=lambda x: f.conv_transpose2d(x, x.transpose(0, 1), x[0, 0, 0, :1], 1, 1, (1, 0), 1, 2),
        points=lambda x: (torch.cdist(x, x + 1), torch.einsum("...ij,...j->...i", x[0, 0], x)),
        antialias=lambda x: f.interpolate(x, scale_factor=0.7, mode="bicubic", antialias=True),
        reflected_ties=lambda x: f.grid_sample(x, halves, "nearest", "reflection", False),
    )
    for mode in ("nearest", "nearest-exact", "bilinear", "area"):
        yield on(mode, partial(resized, mode, (0.7, 1.1)), torch.randn(1, 1, 90, 7))


def resized(mode, factors, x):
    return [f.interpolate(x, scale_factor=factor, mode=mode) for factor in factors]


def dynamic_sizes():
    def pools(x):
        return f.adaptive_avg_pool2d(x, 4), f.adaptive_avg_pool1d(x[0].mT, 3), f.adaptive_avg_pool3d(x, (2, 3, 3))

    few, many = (1, 2, 3, 5, 8, 9, 31), range(2, 200)
    yield (holed := at_sizes("average", pools, few))
    holed.feeds |= {value: (written(torch.rand(1, 2, 8, 4), (0, 0, 0, 0), value),) for value in (NAN, INF)}
    yield at_sizes("largest", lambda x: (f.adaptive_max_pool2d(x, (3, 1)), f.max_pool1d(x[0].mT, 3, 2, 1)), few)
    for mode in ("nearest", "nearest-exact"):
        yield at_sizes(mode, partial(f.interpolate, size=(26, 4), mode=mode), many)
    for mode in ("nearest", "bilinear"):
        yield at_sizes(f"{mode} by a factor", partial(resized, mode, (0.7, 1.25)), many)
    yield at_sizes("% a size", lambda x: [y % x.shape[2] for y in (x * 99, (x * 99).long())], few)
    yield at_sizes("by a size", lambda x: (x.roll(x.shape[2] // 2, 2), x.repeat_interleave(x.shape[2], 1)), few)


@pytest.mark.parametrize("group", [arithmetic, indexing, scatters_and_masks, layers, dynamic_sizes])
def test_the_file_gives_what_pytorch_gives_and_builds(group, tmp_path):
    torch.manual_seed(0)
    trials, path = list(group()), tmp_path / "model.onnx"
    verdicts = judging.judge(trials, path)
    assert not {trial.name: verdict for trial, verdict in verdicts.items() if verdict.kind != RIGHT}
    profile = tuple((1, 2, size, 4) for size in (4, 16, 200))
    shapes = {f"x{number}_0": profile for number, trial in enumerate(trials) if trial.axes}
    trtconv.build(path, tmp_path / "model.engine", "fp32", shapes or None)


def test_common_layers_keep_the_nodes_that_tensorrt_knows(tmp_path):
    def forward(_, x):
        x = f.conv2d(x, torch.ones(4, 4, 1, 1))
        coarse = f.max_pool2d(x.relu(), 3, 2, 1)
        resized = [f.interpolate(coarse, x.shape[2:], mode=mode) for mode in ("nearest", "bilinear")]
        resized += [f.interpolate(x, scale_factor=k, mode=mode) for mode in ("nearest", "bilinear") for k in (2, 0.5)]
        return *resized, f.scaled_dot_product_attention(x, x + 1, x), f.adaptive_avg_pool2d(x, 1), f.relu6(x)

    path = tmp_path / "model.onnx"
    export(Program(forward), torch.randn(2, 4, 12, 10), path, {"x": [0, 2, 3]}, ["x"], check=False)
    nodes = Counter(node.op_type for node in onnx.load(path).graph.node)
    assert nodes >= Counter(Resize=6, MaxPool=1, Relu=1, Softmax=1, ReduceMean=1, Clip=1)
    assert not nodes.keys() & {"Where", "Range", "IsNaN"}


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        ("aten.avg_pool2d", lambda _, x: f.avg_pool2d(x.long()[None, None], 2)),
        ("aten.mode", lambda _, x: x.mode(0)[0]),
        ("aten.as_strided", lambda _, x: x.T.as_strided((2, 2), (1, 2))),
    ],
)
def test_a_refusal_names_the_operator_and_the_line(operator, function, tmp_path):
    with pytest.raises(trtconv.Error, match=rf"(?s){operator}.*test_translations.py, line \d+"):
        export(Program(function), torch.randn(4, 4), tmp_path / "model.onnx", check=False)


def test_a_pyramid_s_resize_is_exact_on_a_long_axis_and_one_node_on_a_short_one(tmp_path):
    def upsampled(_, x):
        x = f.avg_pool1d(x, 1, 2)
        return f.interpolate(f.avg_pool1d(x, 3, 2, 1), size=x.shape[2:])

    path, engines = tmp_path / "m.onnx", tmp_path / "engine.onnx"
    export(Program(upsampled), torch.randn(1, 1, 9), path, {"x": [2]}, ["x"], check=False)
    for longest, resizes in ((8192, 1), (30001, 0)):
        trtconv.convert(path, engines, precision="fp32", shapes={"x": [(1, 1, n) for n in (9, 9, longest)]})
        assert [node.op_type for node in onnx.load(engines).graph.node].count("Resize") == resizes
        assert [str(limit)[:18] for limit in limits.of_model(load_model(engines))] == ["x.shape[2] <= 8192"] * resizes
    for length in (9, 8377, 16381, 16001, 30001):
        x = torch.randn(1, 1, length)
        for run in (ours(path, {"x": x}), onnx_runtime(engines, {"x": x.numpy()})):
            assert_same(run, [upsampled(None, x).numpy()])
    trtconv.build(path, tmp_path / "m.engine", "fp16", {"x": [(1, 1, n) for n in (9, 9, 30001)]})


def test_a_resize_is_judged_at_every_size_of_the_profile_and_not_at_the_largest(tmp_path):
    def upsampled(_, x):
        y = x.new_ones(1, 1, 9001 - x.shape[2]).cumsum(2)
        return f.interpolate(f.avg_pool1d(y, 3, 2, 1), size=y.shape[2:])

    path, engines = tmp_path / "m.onnx", tmp_path / "engine.onnx"
    with judging.quietly():
        export(Program(upsampled), torch.randn(1, 1, 8000), path, {"x": [2]}, ["x"], check=False)
    assert "Resize" in [node.op_type for node in onnx.load(path).graph.node]
    trtconv.convert(path, engines, precision="fp32", shapes={"x": [(1, 1, n) for n in (10, 8000, 8000)]})
    assert "Resize" not in [node.op_type for node in onnx.load(engines).graph.node]
