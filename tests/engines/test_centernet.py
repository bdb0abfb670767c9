import copy
import dataclasses

import onnx
import pytest
import torch

from samples import engines
from samples.centernet import model as centernet
from samples.demo import TOLERANCES, worst_error
from trtconv.runtime.loading import load_runnable

PROFILES = {"image": ((1, 3, 96, 96), (1, 3, 256, 256), (5, 3, 256, 320))}
SHAPES = [(1, 3, 256, 256), (5, 3, 96, 320)]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    sample = dataclasses.replace(centernet.sample(), inputs={"image": torch.randn(1, 3, 128, 128)}, profiles=PROFILES)
    return sample, sample.export(tmp_path_factory.mktemp("centernet"))


def test_file_is_valid_folded_and_matches_pytorch(exported):
    sample, path = exported
    onnx.checker.check_model(path, full_check=True)
    types = [node.op_type for node in onnx.load(path).graph.node]
    assert types.count("TrtconvDeformConv") == 3
    assert not {"Split", "Slice", "Sigmoid", "Concat"} & set(types)
    inputs = {"image": torch.randn(SHAPES[1])}
    assert sample.error(load_runnable(path)(inputs), inputs) < TOLERANCES["fp32"]


@torch.no_grad()
def test_the_offsets_matter(exported):
    sample, _ = exported
    broken = copy.deepcopy(sample.model)
    for module in broken.modules():
        if isinstance(module, centernet.DCNv2):
            module.offset.weight[:18] = module.offset.bias[:18] = 0
    assert worst_error(broken(**sample.inputs), sample.model(**sample.inputs)) > 10 * TOLERANCES["fp16"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_builds(exported, precision):
    sample, path = exported
    assert b"TrtconvDeformConv" in sample.build(path, precision).read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_engine_matches_pytorch(exported, precision):
    sample, path = exported
    engine = sample.build(path, precision)
    for shape in SHAPES:
        inputs = {"image": torch.randn(shape)}
        error = sample.error(engines.run(engine, inputs), inputs)
        print(f"centernet {precision} {shape}: {error:.2e}")
        assert error < TOLERANCES[precision]
    if precision == "fp16":
        layers = engines.report("inspect", engine)["layers"]
        plugins = [layer for layer in layers if layer["plugin"]]
        ours = {tensor["name"] for layer in plugins for tensor in layer["inputs"][:1] + layer["outputs"]}
        assert len(plugins) == 3  # Each makes its own offsets.
        assert not [
            layer
            for layer in layers
            if layer["type"] == "Reformat" and ours & {t["name"] for t in layer["inputs"] + layer["outputs"]}
        ]
