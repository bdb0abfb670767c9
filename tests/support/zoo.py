"""Other people's models, unchanged but for their sizes, and what each must pass."""

import copy
import importlib.resources
from collections import Counter

import onnx
import torch
from torch import nn
from torch.utils import _pytree as pytree

import trtconv
import trtconv_torch
from tests.support import mmcv_extension
from tests.support.graphs import assert_same, ours
from trtconv_torch.exporting.flat import FlatModel


def mmdet_config(name):
    mmcv_extension.install()
    from mmengine import Config

    return Config.fromfile(str(importlib.resources.files("mmdet") / ".mim/configs" / name)).model


def mmdet_model(config):
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    torch.manual_seed(0)  # After the imports, so that the order of the tests does not choose the weights.
    torch.use_deterministic_algorithms(True)  # It fills uninitialised memory with NaN.
    try:
        model = MODELS.build(config).eval()
    finally:
        torch.use_deterministic_algorithms(False)
    for parameter in model.parameters():
        if parameter.isnan().any():  # Such as DINO's level embedding, which is left to a checkpoint.
            nn.init.normal_(parameter)
    return model


def shrunk(config, channels=32):
    """With a thin backbone and neck."""
    config = copy.deepcopy(config)
    config.backbone.update(init_cfg=None, base_channels=8, stem_channels=8, norm_eval=False, frozen_stages=-1)

    def narrow(part):
        for key, value in part.items() if isinstance(part, dict) else enumerate(part):
            if key == "in_channels" and isinstance(value, list):
                part[key] = [count // 8 for count in value]
            elif isinstance(value, dict | list):
                narrow(value)
            elif str(key).endswith("channels") and value in (256, 1024):
                part[key] = channels

    narrow(config)
    return config


def mmdet_samples(height, width, count=1):
    from mmdet.structures import DetDataSample

    size = height, width
    facts = dict(img_shape=size, ori_shape=size, pad_shape=size, batch_input_shape=size, scale_factor=(1.0, 1.0))
    return [DetDataSample(metainfo=facts) for _ in range(count)]


@torch.no_grad()
def enliven(model, run):
    """Offsets start at zero and residual branches switched off, which would prove nothing."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and (not layer.weight.any() or name.endswith("offset")):
            layer.weight.normal_(std=0.3 / layer.weight[0].numel() ** 0.5)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.weight.fill_(0.2 if name.endswith("bn3") else 1)
            layer.momentum = 1.0
            layer.train()
    run()
    return model.eval()


@torch.no_grad()
def outputs(model, *inputs, **options):
    flat = FlatModel(model, inputs, options)
    return [tensor.numpy() for tensor in flat(*flat.examples)]


def check(model, example, other, path, dynamic=None, tolerance=1e-4, **options):
    """Exports, and matches PyTorch on the other inputs. Gives the number of nodes of each type."""
    names = [f"x{index}" for index in range(len(example))]
    trtconv_torch.export(model, example, path, dynamic and dict.fromkeys(names, dynamic), names, kwargs=options)
    got, want = ours(path, dict(zip(names, pytree.tree_leaves(other), strict=True))), outputs(model, *other, **options)
    assert_same(got[: len(want)], want, tolerance)
    assert not any(flag.any() for flag in got[len(want) :])
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def builds(path, *shapes):
    """`shapes` are the first input's smallest, usual and largest."""
    engine = path.with_suffix(".engine")
    trtconv.build(path, engine, "fp16", {"x0": shapes} if shapes else None)
    return engine.stat().st_size > 0
