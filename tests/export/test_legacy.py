"""The standalone TorchScript file. TRTCONV_LEGACY_PYTHON may name a Python with PyTorch 1.x and torchvision."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trtconv
import trtconv_legacy
from tests.support import graphs, libraries, mmcv_extension
from tests.support.foreign import CASES
from tests.support.graphs import assert_same, ours
from trtconv_torch.recognisers import versions

ROOT = Path(__file__).parents[2]
LEGACY = ROOT / "export/trtconv_legacy.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("legacy")
    for file in (LEGACY, libraries.__file__, ROOT / "tests/support/legacy_process.py"):
        shutil.copy(file, folder)
    for name, case in CASES.items():
        np.savez(folder / f"{name}.inputs.npz", **case.inputs)
        np.savez(folder / f"{name}.weights.npz", **case.weights)
    command = [os.environ.get("TRTCONV_LEGACY_PYTHON") or sys.executable, folder / "legacy_process.py", folder]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""})
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.parametrize("name", libraries.CALLS)
def test_layer(folder, name):
    case = CASES[libraries.CALLS[name][0]]
    assert_same(ours(folder / f"{name}.onnx", case.inputs), [case.want])
    assert_same([np.load(folder / f"{name}.result.npz")["output"]], [case.want])


@pytest.mark.parametrize(("name", "node"), [("network", "TrtconvDeformConv"), ("masked", "TrtconvMaskedConv")])
def test_model(folder, name, node):
    arrays = dict(np.load(folder / f"{name}.result.npz"))
    want = arrays.pop("output")
    assert_same(ours(folder / f"{name}.onnx", arrays), [want])
    types = graphs.op_types(folder / f"{name}.onnx")
    assert node in types
    assert not {"BatchNormalization", "Relu", "Sigmoid", "Slice", "Split"} & set(types)


def test_a_size_that_took_another_branch_is_refused(folder):
    x = np.ones((3, 2, 4, 10), np.float32)
    assert_same(ours(folder / "even.onnx", {"x": x}), [4 * x])
    with pytest.raises(trtconv.Error, match="Reshape"):
        ours(folder / "even.onnx", {"x": x[..., :7]})
    profile = [(1, 2, 4, width) for width in (2, 6, 64)]
    trtconv.build(folder / "even.onnx", folder / "even.engine", "fp16", {"x": profile})


def test_it_knows_the_releases_that_the_exporter_does():
    mmcv_extension.install()
    from mmcv.ops import deform_conv, masked_conv, modulated_deform_conv, multi_scale_deform_attn

    assert set(trtconv_legacy._RELEASES.split()) <= {digest for _, digest in versions.known_digests()}
    for function in (
        deform_conv.DeformConv2dFunction.forward,
        masked_conv.MaskedConv2dFunction.forward,
        modulated_deform_conv.ModulatedDeformConv2dFunction.forward,
        multi_scale_deform_attn.MultiScaleDeformableAttnFunction.forward,
        multi_scale_deform_attn.multi_scale_deformable_attn_pytorch,
    ):
        assert trtconv_legacy._is_known(function), function


def test_it_has_the_syntax_of_python_3_8():
    ast.parse(LEGACY.read_text(), feature_version=(3, 8))
