"""BasicSR's BasicVSR++, unchanged, on three frames of its smallest size.

TRTCONV_BASICVSRPP may name a folder for the exported model and PyTorch's result. An empty one is filled, and a full one
serves the engine tests on a machine without BasicSR.
"""

import copy
import gzip
import os
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch

import trtconv_torch
from samples import engines, weights
from samples.demo import TOLERANCES, relative_error
from tests.support import basicsr
from trtconv.runtime.loading import load_runnable


@pytest.fixture(scope="module")
@torch.no_grad()
def network():
    architecture = basicsr.load("archs.basicvsrpp_arch").BasicVSRPlusPlus
    torch.manual_seed(0)
    with mock.patch("torch.cuda.is_available", return_value=True):  # Or it leaves out its deformable layers.
        model = architecture(mid_channels=16, num_blocks=1).eval()
    # With its own initial weights, the output is little more than the enlarged input.
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d) and not name.startswith("spynet") and not name.endswith("conv2"):
            torch.nn.init.kaiming_normal_(layer.weight)
    for layer in model.deform_align.values():
        torch.nn.init.kaiming_normal_(layer.weight)
    frames = torch.rand(1, 3, 3, 64, 64)
    weights.calibrate(model, [frames], [layer.conv_offset[-1] for layer in model.deform_align.values()], sigma=0.2)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())  # The file then compresses to half.
    return model, frames


@pytest.fixture(scope="module")
def exported(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("basicvsrpp") / "basicvsrpp.onnx"
    folder = Path(os.environ.get("TRTCONV_BASICVSRPP") or path.parent)
    archive, arrays = folder / "basicvsrpp.onnx.gz", folder / "arrays.npz"
    if not archive.exists():
        model, frames = request.getfixturevalue("network")
        trtconv_torch.export(model, (frames,), path)
        with torch.no_grad():
            np.savez(arrays, lqs=frames.numpy(), output=model(frames).numpy())
        archive.write_bytes(gzip.compress(path.read_bytes(), 1))
    path.write_bytes(gzip.decompress(archive.read_bytes()))
    with np.load(arrays) as stored:
        return path, {"lqs": stored["lqs"]}, stored["output"]


@pytest.mark.slow
def test_file_is_valid_and_matches_pytorch(exported):
    path, inputs, want = exported
    onnx.checker.check_model(path, full_check=True)
    assert [node.op_type for node in onnx.load(path).graph.node].count("TrtconvDeformConv") == 8
    assert relative_error(load_runnable(path)(inputs)["output"], want) < TOLERANCES["fp32"]


@torch.no_grad()
def test_the_offsets_matter(network):
    model, frames = network
    broken = copy.deepcopy(model)
    for layer in broken.deform_align.values():
        layer.max_residue_magnitude = 0
    assert relative_error(broken(frames), model(frames)) > 10 * TOLERANCES["fp16"]


@pytest.mark.skipif(bool(os.environ.get("TRTCONV_ENGINE_PYTHON")), reason="the test that runs the engine builds it")
@pytest.mark.slow
def test_builds(exported):
    assert b"TrtconvDeformConv" in engines.build(exported[0], "fp16").read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_engine_matches_pytorch(exported, precision):
    path, inputs, want = exported
    error = relative_error(engines.run(engines.build(path, precision), inputs)["output"], want)
    print(f"basicvsrpp {precision}: {error:.2e}")
    assert error < TOLERANCES[precision]
