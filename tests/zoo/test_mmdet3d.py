"""mmdet3d's own configs and classes, from points to final boxes."""

import importlib.resources
from functools import partial

import onnx
import pytest
import torch
from torch import nn

import trtconv_torch
from tests.support import mmcv_extension, row_programs, zoo
from tests.support.graphs import assert_same
from trtconv.runtime.cpu import CpuModel
from trtconv.runtime.loading import load_runnable
from trtconv.signature import ASSUMPTION_SUFFIX

CENTERPOINT = "centerpoint/centerpoint_{}_second_secfpn_{}8xb4-cyclic-20e_nus-3d.py"
POINTPILLARS = "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class.py"
DYNAMIC_PILLARS = "dynamic_voxelization/pointpillars_dv_secfpn_8xb6-160e_kitti-3d-car.py"
SLOW = pytest.mark.slow
RANGE = [-6.4, -6.4, -5, 6.4, 6.4, 3]


class FromPoints(nn.Module):
    """As in the manual."""

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, points):
        from mmdet3d.structures import Det3DDataSample, LiDARInstance3DBoxes

        sample = Det3DDataSample(metainfo={"box_type_3d": LiDARInstance3DBoxes})
        return self.detector.test_step({"inputs": {"points": [points]}, "data_samples": [sample]})[0].pred_instances_3d


def cloud(count, columns):
    """Some points are out of range."""
    return (torch.rand(count, columns) - 0.5) * torch.tensor([14, 14, 4, 1, 1])[:columns]


def detector(name, edit):
    torch.set_num_threads(1)  # On more, spconv gets a few rows wrong at random.
    mmcv_extension.install()
    from mmdet3d.registry import MODELS
    from mmengine import Config, DefaultScope

    config = Config.fromfile(str(importlib.resources.files("mmdet3d") / ".mim/configs" / name)).model
    config.train_cfg = None
    columns = edit(config)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmdet3d"):
        model = FromPoints(MODELS.build(config)).eval()
    return zoo.enliven(model, lambda: model(cloud(600, columns))), columns


def _small_grid(config, encoder, size):
    voxels = config.data_preprocessor.voxel_layer
    voxels.update({"max_num_points": 4, "max_voxels": (1000, 1000)} if voxels.max_num_points > 0 else {})
    for part in (voxels, encoder):
        part.update({"point_cloud_range": RANGE, "voxel_size": size} if "voxel_size" in part else {})


def _thin(backbone, neck):
    levels = len(backbone.layer_nums)
    backbone.update(layer_nums=[0] * levels, out_channels=[8] * levels)
    neck.update(in_channels=[8] * levels, out_channels=[8] * levels)
    return 8 * levels


def centerpoint(config, tasks=2, size=(0.2, 0.2, 8)):
    head = config.pts_bbox_head
    _small_grid(config, config.pts_voxel_encoder, size)
    config.pts_middle_encoder.update({"output_shape": (64, 64)} if "output_shape" in config.pts_middle_encoder else {})
    head.update(in_channels=_thin(config.pts_backbone, config.pts_neck), tasks=head.tasks[:tasks], share_conv_channel=8)
    head.separate_head.update(head_conv=8)
    head.bbox_coder.update(pc_range=RANGE[:2], max_num=40, post_center_range=[-6, -6, -9, 6, 6, 9])
    config.test_cfg.pts.update(post_max_size=12, score_threshold=0.12)
    return 5


def sparse_centerpoint(config):
    """With two stages of the encoder's four."""
    stages = dict(encoder_channels=((4, 8), (8,)), encoder_paddings=((0, 1), (0,)))
    config.pts_middle_encoder.update(sparse_shape=[11, 32, 32], base_channels=4, output_channels=4, **stages)
    config.pts_backbone.update(in_channels=8)
    return centerpoint(config, 1, (0.4, 0.4, 0.8))


def pointpillars(config, classes=1):
    _small_grid(config, config.voxel_encoder, [0.2, 0.2, 8])
    config.voxel_encoder.update(feat_channels=[8])
    config.middle_encoder.update(in_channels=8, output_shape=[64, 64])
    config.backbone.update(in_channels=8)
    channels, anchors = _thin(config.backbone, config.neck), config.bbox_head.anchor_generator
    anchors.sizes = anchors.sizes[-classes:]
    config.bbox_head.update(in_channels=channels, feat_channels=channels, num_classes=len(anchors.sizes))
    anchors.ranges = [[*RANGE[:2], -1, *RANGE[3:5], -1]] * len(anchors.sizes)
    config.test_cfg.update(score_thr=0.7, nms_pre=60, max_num=20)
    return 4


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        pytest.param(POINTPILLARS, pointpillars, id="pointpillars"),
        pytest.param(POINTPILLARS, partial(pointpillars, classes=3), id="three-classes", marks=SLOW),
        pytest.param(CENTERPOINT.format("pillar02", "head-circlenms_"), centerpoint, id="circles", marks=SLOW),
        pytest.param(CENTERPOINT.format("voxel01", ""), sparse_centerpoint, id="rotated"),
        pytest.param(DYNAMIC_PILLARS, pointpillars, id="dynamic", marks=SLOW),
    ],
)
def test_from_points_to_boxes(name, edit, tmp_path):
    (model, columns), path = detector(name, edit), tmp_path / "model.onnx"
    names = ["x0"], ["boxes", "labels", "scores"]
    report = trtconv_torch.export(model, cloud(400, columns), path, {"x0": [0]}, *names, example=False)
    assert all(limit.holds({"x0": (size, columns)}) for limit in report.limits for size in (2, 300_000))
    assert not [each.name for each in onnx.load(path).graph.output if each.name.endswith(ASSUMPTION_SUFFIX)]
    runners = load_runnable(path), CpuModel(row_programs.counted(path))
    for count in (60, 900):  # With fewer points, empty cells give equal scores.
        points = cloud(count, columns)
        want = zoo.outputs(model, points)
        for run in runners:
            assert_same(list(run(x0=points.numpy()).values())[:3], want, 1e-4)
    assert len(want[0]) > 5
    assert zoo.builds(path, (2, columns), (30_000, columns), (300_000, columns))
