import collections

import numpy as np
import onnx
import pytest
import torch

from samples.ceasc import model as ceasc
from samples.demo import TOLERANCES, worst_error
from tests.support.replay import replay
from trtconv.runtime.loading import load_runnable

LEVELS = ((48, 64), (24, 32), (12, 16), (6, 8), (3, 4))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    sample = ceasc.sample(64, LEVELS)
    sample.inputs["p6"].zero_()
    assert not sample.model(*sample.inputs.values())["classes_mask6"].any()
    return sample, sample.export(tmp_path_factory.mktemp("ceasc"))


def test_file_shares_lists_folds_and_works_where_the_example_was_empty(exported):
    sample, path = exported
    onnx.checker.check_model(path, full_check=True)
    types = collections.Counter(node.op_type for node in onnx.load(path).graph.node)
    assert (types["TrtconvActivePixels"], types["TrtconvMaskedConv"], types["Relu"], types["Add"]) == (10, 50, 0, 0)
    inputs = ceasc.pyramid(64, LEVELS)
    found = load_runnable(path)(inputs)
    assert found["classes_mask6"].any()
    assert sample.error(found, inputs) < TOLERANCES["fp32"]


@torch.no_grad()
def test_the_kernels_matter(exported):
    sample, _ = exported
    broken = ceasc.sample(64, LEVELS).model
    for layer in (*broken.boxes.convs, broken.boxes.predict):
        layer.weight.copy_(layer.weight.flip(3))
    assert worst_error(broken(*sample.inputs.values()), sample.model(*sample.inputs.values())) > 10 * TOLERANCES["fp16"]


def test_builds(exported):
    assert b"TrtconvMaskedConv" in exported[0].build(exported[1], "fp16").read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_graph_replayed_with_different_masks_matches_pytorch(exported, precision):
    sample, path = exported
    batches = [ceasc.pyramid(64, LEVELS) for _ in range(4)]
    flipped = []
    for inputs, found in zip(batches, replay(sample.build(path, precision), batches), strict=True):
        own = sample.model(*inputs.values())
        flipped += [(own[name].numpy() != found[name]).ravel() for name in own if "mask" in name]
        print(f"ceasc {precision}: {sample.error(found, inputs):.2e}")
        assert sample.error(found, inputs) < TOLERANCES[precision]
    print(f"flipped {np.concatenate(flipped).mean():.2e}")
    assert np.concatenate(flipped).mean() < 0.001
