import onnx
import pytest
import torch

import trtconv
from samples import engines
from samples.demo import TOLERANCES, Sample, relative_error
from trtconv.building import conv_choice
from trtconv.runtime.loading import load_runnable

medical3d = pytest.importorskip("samples.medical3d.model", reason="needs MONAI")
every_model = pytest.mark.parametrize("name", ["r3d18", "dynunet", "mednext"])


def exported(name, folder):
    sample = getattr(medical3d, name)(32)
    sample.build_options = ("--conv3d", "plugin")
    return sample, sample.export(folder)


@pytest.mark.parametrize(
    "name", ["dynunet", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mednext", "r3d18"))]
)
def test_every_layer_becomes_a_plugin_matches_pytorch_and_builds(name, tmp_path):
    sample, path = exported(name, tmp_path)
    trtconv.convert(path, path, conv3d="plugin")
    onnx.checker.check_model(path, full_check=True)
    types = {node.op_type for node in onnx.load(path).graph.node}
    assert not types & {
        "Conv",
        "ConvTranspose",
        "InstanceNormalization",
        "BatchNormalization",
        "Relu",
        "LeakyRelu",
        "Gelu",
    }
    found = load_runnable(path)(sample.inputs)
    assert sample.error(found) < TOLERANCES["fp32"]
    assert b"TrtconvConv" in sample.build(path, "fp16").read_bytes()
    with torch.no_grad():
        for parameter in sample.model.parameters():
            parameter.copy_(parameter.flip(-1) if parameter.dim() == 5 else parameter)
        assert relative_error(found["output"], sample.model(*sample.inputs.values())) > 10 * TOLERANCES["fp16"]


@pytest.mark.gpu
@every_model
def test_engines_match_pytorch(name, tmp_path):
    sample, path = exported(name, tmp_path)
    errors = {
        precision: sample.error(engines.run(sample.build(path, precision), sample.inputs)) for precision in TOLERANCES
    }
    print(name, errors)
    assert all(errors[precision] < tolerance for precision, tolerance in TOLERANCES.items())


def test_timing_that_cannot_start_says_why_and_leaves_the_layers_to_the_rule(tmp_path):
    with pytest.warns(UserWarning, match="go by the rule.*TRTCONV_TENSORRT is 'none'"):
        assert list(conv_choice.time_files([tmp_path / "a", tmp_path / "b"], None, 1, "none", 0)) == [None, None]


@pytest.mark.gpu
def test_auto_times_both_ways_under_a_cap_and_remembers(tmp_path, monkeypatch):
    layers = torch.nn.Conv3d(32, 32, 5, padding=2, groups=32), torch.nn.ConvTranspose3d(32, 32, 3, 2, groups=32)
    sample = Sample("auto", torch.nn.Sequential(*layers), {"x": torch.randn(1, 32, 48, 48, 48)})
    monkeypatch.setenv("TRTCONV_CACHE_DIR", str(tmp_path / "trtconv"))
    monkeypatch.setenv("TRTCONV_LAYER_SECONDS", "12")
    first, again = (
        engines.command("build", sample.export(tmp_path), "-o", tmp_path / "e", "--precision", "fp16").stderr
        for _ in range(2)
    )
    print(first)
    assert first.count(": plugin (plugin ") == 2
    assert again == first
    assert sample.error(engines.run(tmp_path / "e", sample.inputs)) < TOLERANCES["fp16"]
