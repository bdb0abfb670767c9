"""mmdet's own configs and mmcv's own classes."""

from pathlib import Path

import pytest
import torch
from torch.nn import Conv2d

from samples import engines
from tests.export.programs import Program
from tests.support import mmcv_extension, row_programs, zoo
from tests.support.graphs import assert_same, ours
from trtconv.runtime.cpu import CpuModel

DENSE = {
    "resnet-dcn": "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
    "vfnet": "vfnet/vfnet_r50_fpn_1x_coco.py",
    "reppoints": "reppoints/reppoints-moment_r50_fpn-gn_head-gn_1x_coco.py",
    "ga-retinanet": "guided_anchoring/ga-retinanet_r50_fpn_1x_coco.py",
    "atss-dyhead": "dyhead/atss_r50_fpn_dyhead_1x_coco.py",
}
MASK_RCNN = "dcn/mask-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py"


def detector(name, edit=lambda config: None):
    config = zoo.shrunk(zoo.mmdet_config(name))
    edit(config)
    model = zoo.mmdet_model(config)
    return zoo.enliven(model, lambda: model.extract_feat(torch.randn(4, 3, 128, 160)))


def fewer_layers(config):
    if isinstance(config.neck, list):
        config.neck[1].num_blocks = 1
    for key, value in config.get("bbox_head", {}).items():
        if key in ("stacked_convs", "num_classes"):
            config.bbox_head[key] = min(value, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", DENSE)
def test_with_a_dynamic_image(name, tmp_path, recwarn):
    model, path = detector(DENSE[name], fewer_layers), tmp_path / "model.onnx"
    model = model.backbone if name == "resnet-dcn" else model
    nodes = zoo.check(model, (torch.randn(1, 3, 288, 320),), (torch.randn(1, 3, 320, 384),), path, [2, 3])
    assert nodes["TrtconvDeformConv"] >= 10
    notes = [str(each.message) for each in recwarn if "flat memory" in str(each.message)]
    assert bool(notes) == (name == "atss-dyhead") and all("spatial_conv_high" in note for note in notes)
    assert engines.report("inspect", path)
    assert zoo.builds(path, (1, 3, 288, 320), (1, 3, 320, 384), (1, 3, 640, 640))


def test_an_image_smaller_than_the_kernel_is_no_shape_limit(tmp_path):
    mmcv_extension.install()
    from mmcv.ops import DeformConv2d

    model = Program(lambda m, x: m.conv(x, m.offset(x)), conv=DeformConv2d(4, 6, 3, padding=1), offset=Conv2d(4, 18, 1))
    zoo.check(model, (torch.randn(1, 4, 5, 6),), (torch.randn(1, 4, 2, 1),), tmp_path / "model.onnx", [2, 3])


def fewer_boxes(config):
    config.test_cfg.rpn.update(nms_pre=60, max_per_img=30)
    config.test_cfg.rcnn.update(max_per_img=8, score_thr=0.2)
    config.roi_head.bbox_head.num_classes = 3
    if "mask_head" in config.roi_head:
        config.roi_head.mask_head.update(num_classes=3, num_convs=1)


def predicts(model, path):
    options = dict(data_samples=zoo.mmdet_samples(128, 160), mode="predict")
    other = torch.randn(1, 3, 128, 160)
    want = zoo.outputs(model, other, **options)
    assert len(want[0]) > 2
    nodes = zoo.check(model, (torch.randn_like(other),), (other,), path, **options)
    as_engine = CpuModel(row_programs.counted(path))({"x0": other.numpy()})
    assert_same(list(as_engine.values())[: len(want)], want, 1e-4)
    return nodes


@pytest.mark.slow
@pytest.mark.parametrize("has_masks", [False, True])
def test_mask_rcnn_from_an_image_to_boxes_and_masks(has_masks, tmp_path, monkeypatch):
    def edit(config):
        fewer_boxes(config)
        config.roi_head.update({} if has_masks else {"mask_head": None})

    mmcv_extension.install()
    from mmdet.models.backbones.resnet import Bottleneck, ResNet

    monkeypatch.setitem(ResNet.arch_settings, 50, (Bottleneck, (1, 1, 1, 1)))
    model, path = detector(MASK_RCNN, edit), tmp_path / "model.onnx"
    nodes = predicts(model, path)
    assert (nodes["TrtconvDeformConv"], nodes["RoiAlign"], nodes["NonMaxSuppression"]) == (3, 4 + 4 * has_masks, 2)
    assert zoo.builds(path)


@pytest.mark.slow
def test_faster_rcnn_with_deformable_pooling(tmp_path):
    def edit(config):
        fewer_boxes(config)
        config.roi_head.bbox_roi_extractor.roi_layer.update(deform_fc_channels=16)

    assert (
        predicts(detector("dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py", edit), tmp_path / "model.onnx")["RoiAlign"]
        == 8
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cascade_rcnn/cascade-mask-rcnn", "htc/htc-without-semantic"])
def test_a_cascade_s_tests_for_no_boxes_are_proved(name, tmp_path):
    from mmengine.structures import InstanceData

    config = zoo.shrunk(zoo.mmdet_config(f"{name}_r50_fpn_1x_coco.py"), 8)
    head = config.roi_head
    head.update(test_cfg=config.test_cfg.rcnn, train_cfg=None)
    head.bbox_roi_extractor.featmap_strides = head.mask_roi_extractor.featmap_strides = [4]
    for stage in (*head.bbox_head, *(head.mask_head if "htc" in name else [head.mask_head])):
        stage.num_classes = 2

    def forward(m, features, boxes):
        proposals = InstanceData(bboxes=boxes[boxes[:, 0] > 2])
        return m.head.predict([features], [proposals], zoo.mmdet_samples(32, 32), rescale=True)[0]

    features, boxes = torch.randn(1, 8, 8, 8), (torch.rand(6, 4) * 8).cumsum(1)
    zoo.check(
        Program(forward, head=zoo.mmdet_model(head)), (features, boxes), (features, boxes + 1), tmp_path / "m.onnx"
    )


@pytest.mark.slow
def test_a_dense_detector_from_an_image_to_boxes(tmp_path):
    def edit(config):
        fewer_layers(config)
        config.test_cfg.update(score_thr=0.5, nms_pre=20, max_per_img=8)

    assert predicts(detector(DENSE["vfnet"], edit), tmp_path / "model.onnx")["NonMaxSuppression"] == 1
    assert zoo.builds(tmp_path / "model.onnx")


@pytest.mark.slow
def test_dino(tmp_path):
    config = zoo.shrunk(zoo.mmdet_config("dino/dino-4scale_r50_8xb2-12e_coco.py"), 256)
    config.update(num_queries=20)
    config.encoder.num_layers, config.decoder.num_layers = 1, 2
    for part in (config.encoder, config.decoder):
        part.layer_cfg.ffn_cfg.feedforward_channels = 32
    model, path = zoo.mmdet_model(config), tmp_path / "model.onnx"
    zoo.enliven(model, lambda: model.extract_feat(torch.randn(4, 3, 96, 128)))
    example, other = torch.randn(2, 1, 3, 96, 128)
    assert (
        zoo.check(model, (example,), (other,), path, data_samples=zoo.mmdet_samples(96, 128))["TrtconvDeformAttention"]
        == 3
    )
    assert zoo.builds(path)


@pytest.mark.slow
def test_the_manual_s_example(tmp_path, monkeypatch):
    from mmengine import Config

    monkeypatch.chdir(tmp_path)
    config = zoo.shrunk(zoo.mmdet_config(DENSE["resnet-dcn"]))
    fewer_boxes(config)
    model, (image, other) = detector(DENSE["resnet-dcn"], fewer_boxes), torch.randn(2, 1, 3, 128, 160)
    torch.save(
        {"state_dict": model.state_dict(), "meta": {"dataset_meta": {"classes": "abc", "palette": "random"}}},
        "weights.pth",
    )
    names = dict(
        config=Config(dict(model=config, test_dataloader=dict(dataset=dict(type="CocoDataset")))),
        checkpoint="weights.pth",
        image=image,
    )
    exec((Path(__file__).parents[2] / "docs/mmdetection.md").read_text().split("```")[1].removeprefix("python"), names)
    assert_same(ours("detector.onnx", {"image": other}), zoo.outputs(model, other, [names["sample"]], "predict"), 1e-4)
