"""The detectors of transformers, from small configs, with a dynamic batch."""

import pytest
import torch
import transformers as hf

from samples import engines
from samples.detr import model as detr
from tests.support import zoo

SIZE = 96, 128


def resnet(*stages):
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4, out_indices=list(stages))


def real_time(**more):
    sizes = dict(
        encoder_hidden_dim=32, d_model=32, encoder_ffn_dim=32, decoder_ffn_dim=32, decoder_in_channels=[32] * 3
    )
    return dict(encoder_in_channels=[16, 24, 32], decoder_layers=2, num_queries=20, num_labels=5, **sizes, **more)


def deformable_detr():
    sizes = dict(d_model=32, encoder_ffn_dim=32, decoder_ffn_dim=32, encoder_layers=1, decoder_layers=2, num_queries=20)
    return hf.DeformableDetrForObjectDetection(hf.DeformableDetrConfig(backbone_config=resnet(2, 3, 4), **sizes)), 3


def rt_detr_v2():
    backbone = hf.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    return hf.RTDetrV2ForObjectDetection(hf.RTDetrV2Config(backbone_config=backbone, **real_time())), 2


def d_fine():
    config = hf.DFineConfig(backbone_config=resnet(2, 3, 4), **real_time(decoder_n_points=[3, 6, 3], depth_mult=0.34))
    return hf.DFineForObjectDetection(config), 2


def mask2former():
    backbone = hf.SwinConfig(
        embed_dim=8, depths=[1, 2, 1, 1], num_heads=[1, 2, 2, 4], window_size=4, out_indices=[1, 2, 3, 4]
    )
    sizes = dict(feature_size=32, mask_feature_size=32, hidden_dim=32, encoder_feedforward_dim=32, dim_feedforward=32)
    config = hf.Mask2FormerConfig(backbone_config=backbone, encoder_layers=2, decoder_layers=3, num_queries=10, **sizes)
    return hf.Mask2FormerForUniversalSegmentation(config), 2


@pytest.mark.parametrize(
    "make",
    [deformable_detr, *(pytest.param(make, marks=pytest.mark.slow) for make in (mask2former, rt_detr_v2, d_fine))],
)
def test_every_attention_layer_is_our_node(make, tmp_path):
    (model, layers), path = make(), tmp_path / "model.onnx"
    zoo.enliven(model.eval(), lambda: model(torch.randn(4, 3, *SIZE)))
    nodes = zoo.check(model, (torch.randn(1, 3, *SIZE),), (torch.randn(3, 3, *SIZE),), path, [0])
    assert nodes["TrtconvDeformAttention"] == layers and "GridSample" not in nodes
    assert zoo.builds(path, *((batch, 3, *SIZE) for batch in (1, 2, 4)))


@pytest.mark.slow
def test_the_sample(tmp_path):
    sample = detr.sample(2, (96, 128))
    assert sample.error(engines.run(sample.export(tmp_path), sample.inputs)) < 1e-4
