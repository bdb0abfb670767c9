"""Functions of other libraries whose arguments or layouts are their own."""

import itertools

import numpy as np
import pytest
import torch
import torchvision
from torch.autograd import Function
from torch.nn import functional

import trtconv
from tests.support import mmcv_extension, zoo
from tests.support.graphs import assert_same, ours
from tests.support.libraries import Caller, missing_extension
from trtconv_torch import export

mmcv_extension.install()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def exported(call, path, *inputs):
    names = [f"x{index}" for index in range(len(inputs))]
    export(Caller(lambda _, *tensors: call(*tensors), {}), inputs, path, input_names=names)
    return ours(path, dict(zip(names, inputs, strict=True)))


def by_grid_sample(x, weight, offset, mask, bias, pad):
    """A deformable convolution of any rank, with a channel's own offsets and mask, as [N, C, taps, (axes,) *size]."""
    rank, total = x.dim() - 2, 0
    places = torch.stack(torch.meshgrid(*map(torch.arange, mask.shape[3:]), indexing="ij"), -1)
    for index, tap in enumerate(itertools.product(*map(range, weight.shape[2:]))):
        at = places + torch.tensor(tap) - pad + offset[:, :, index].flatten(0, 1).movedim(1, -1)
        grid, planes = ((2 * at + 1) / torch.tensor(x.shape[2:]) - 1).flip(-1), x.flatten(0, 1)[:, None]
        if rank == 1:
            grid, planes = functional.pad(grid, (0, 1))[:, None], planes[:, None]
        samples = functional.grid_sample(planes, grid, align_corners=False).view_as(mask[:, :, index])
        total = total + torch.einsum("nc...,oc->no...", samples * mask[:, :, index], weight[(..., *tap)])
    return (total + bias.view(-1, *[1] * rank)).numpy()


def test_arguments_in_another_order(path):
    class ModulatedDeformConvFunction(Function):
        @staticmethod
        def forward(ctx, weight, bias, x, mask, offsets, dilation, offset_groups, padding, stride=2):
            missing_extension()

    x, weight, bias, offset, mask = map(torch.randn, ((2, 4, 7, 9), (6, 4, 3, 3), 6, (2, 18, 3, 4), (2, 9, 3, 4)))
    got = exported(lambda *maps: ModulatedDeformConvFunction.apply(*maps, 2, 1, 1), path, weight, bias, x, mask, offset)
    assert_same(got, [torchvision.ops.deform_conv2d(x, offset, weight, bias, 2, 1, 2, mask).numpy()])


def test_a_tensor_that_would_be_dropped_is_refused(path):
    class DeformConvFunction(Function):
        @staticmethod
        def forward(ctx, input, offset, weight, stride, padding, dilation, gain):
            missing_extension()

    inputs = map(torch.randn, ((1, 2, 4, 4), (1, 2, 4, 4), (2, 2, 1, 1), 2))
    with pytest.raises(trtconv.Error, match=r"(?s)'gain'.*register_layer"):
        exported(lambda *maps: DeformConvFunction.apply(*maps[:3], 1, 0, 1, maps[3]), path, *inputs)


def test_packed_offsets_in_two_groups(path):
    class _DCNv2(Function):
        @staticmethod
        def forward(ctx, input, offset_mask, weight, bias, stride, padding, dilation, deformable_groups):
            missing_extension()

    x, packed, weight, bias = inputs = tuple(map(torch.randn, ((2, 4, 5, 7), (2, 54, 5, 7), (6, 4, 3, 3), 6)))
    want = torchvision.ops.deform_conv2d(x, packed[:, :36], weight, bias, padding=1, mask=packed[:, 36:].sigmoid())
    assert_same(exported(lambda *maps: _DCNv2.apply(*maps, 1, 1, 1, 2), path, *inputs), [want.numpy()])


def test_d3d(path):
    class DeformConvFunction(Function):
        @staticmethod
        def forward(ctx, input, offset, weight, bias, stride, padding, dilation, group, deformable_groups, im2col_step):
            missing_extension()

    x, offset, weight, bias = inputs = tuple(map(torch.randn, ((2, 4, 3, 4, 5), (2, 81, 3, 4, 5), (6, 4, 3, 3, 3), 6)))
    shared = offset.view(2, 1, 27, 3, 3, 4, 5).expand(-1, 4, -1, -1, -1, -1, -1)
    want = by_grid_sample(x, weight, shared, torch.ones(2, 4, 27, 3, 4, 5), bias, 1)
    assert_same(exported(lambda *maps: DeformConvFunction.apply(*maps, 1, 1, 1, 1, 1, 64), path, *inputs), [want])


@pytest.mark.parametrize(
    ("rank", "offset_groups", "mask_groups"), [(1, 2, 2), (2, 2, 3), (2, 0, 2), (2, 0, 0), (3, 3, 0)]
)
def test_tvdcn(rank, offset_groups, mask_groups, path):
    tvdcn = pytest.importorskip("tvdcn")
    size, taps = (5, 4, 3)[:rank], 3**rank
    x, weight, bias = torch.randn(2, 6, *size), torch.randn(4, 6, *[3] * rank), torch.randn(4)
    offset = torch.randn(2, offset_groups, taps, rank, *size) if offset_groups else torch.zeros(2, 1, taps, rank, *size)
    mask = torch.rand(2, mask_groups, taps, *size) if mask_groups else torch.ones(2, 1, taps, *size)
    given = offset.flatten(1, 3) if offset_groups else None, mask.flatten(1, 2) if mask_groups else None
    got = exported(lambda x: getattr(tvdcn, f"deform_conv{rank}d")(x, weight, *given, bias, padding=1), path, x)
    by_channel = (maps.repeat_interleave(6 // maps.shape[1], 1) for maps in (offset, mask))
    assert_same(got, [by_grid_sample(x, weight, *by_channel, bias, 1)])


def test_offsets_of_another_level(path):
    from mmcv.ops import ModulatedDeformConv2d

    def inputs(height, width):
        return (
            torch.randn(2, 4, height // 2, width // 2),
            torch.randn(2, 18, height, width),
            torch.rand(2, 9, height, width),
        )

    layer = torch.nn.Sequential()
    layer.coarse = ModulatedDeformConv2d(4, 6, 3, padding=1)
    layer.forward = lambda x, offset, mask: layer.coarse(x, offset, mask)
    with pytest.warns(UserWarning, match=r"(?s)flat memory.*in the layer 'coarse'"):
        zoo.check(layer, inputs(8, 12), inputs(8, 12), path)
    with pytest.raises(trtconv.Error, match="offset"):
        export(layer, (torch.randn(2, 4, 9, 9), *inputs(8, 12)[1:]), path)


def boxes(count):
    """On two images of 64 by 80. Some reach outside, and some have bins of whole cells."""
    corners = torch.rand(count, 2) * 60 - 8
    extents = torch.where(torch.rand(count, 1) < 0.3, 24.0, torch.rand(count, 2) * 40)
    return torch.cat([torch.randint(2, (count, 1)), corners.round(), corners.round() + extents], 1)


@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("kind", ["aligned", "unaligned", "deformable"])
def test_roi_pooling(kind, samples, path):
    from mmcv import ops

    def pool(_, x, rois):
        if kind != "deformable":
            return ops.roi_align(x, rois, (3, 2), 0.25, samples, "avg", kind == "aligned")
        return ops.deform_roi_pool(
            x, rois, (rois[:, 1:3, None, None] * torch.arange(1, 7).view(3, 2)).sin(), (3, 2), 0.25, samples, 0.2
        )

    zoo.check(Caller(pool, {}), *((torch.randn(2, 4, 16, 20), boxes(40)) for _ in range(2)), path)


def test_a_maximum_of_a_roi_is_refused(path):
    from mmcv import ops

    with pytest.raises(trtconv.Error, match="pool_mode='avg'"):
        exported(
            lambda x, rois: ops.roi_align(x, rois, 2, 1.0, 2, "max", True), path, torch.randn(2, 4, 8, 8), boxes(3)
        )


@pytest.mark.parametrize("options", [{}, dict(offset=1, max_num=5), dict(score_threshold=0.6)])
def test_nms(options, path):
    from mmcv import ops

    def kept(_, rois, scores):
        passing = scores > 0.2
        return ops.batched_nms(
            rois[passing, 1:], scores[passing], rois[passing, 0].long(), dict(iou_threshold=0.3, **options)
        )

    zoo.check(Caller(kept, {}), (boxes(50), torch.rand(50)), (boxes(80), torch.rand(80)), path, [0])
    nothing = ours(path, {"x0": boxes(9), "x1": np.zeros(9, np.float32)})
    assert [array.shape for array in nothing] == [(0, 5), (0,)]
