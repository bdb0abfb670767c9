"""Other tools' files as engines. Without a GPU, TensorRT-RTX builds them and they are not run."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import trtconv
from tests.support import foreign, graphs
from tests.support.graphs import assert_same
from trtconv import inspection

NODE_TESTS = foreign.onnx_node_tests()
NEWER_NODES = """g (float[1,5,6,8] x, float[1,4,4,2] grid) => (float[1,3,4,4] a, float[1,2,6,8] b, float[1,3,6,8] c) {
    first, last = Split<axis=1, num_outputs=2>(x)
    curved = Gelu(first)
    a = GridSample<mode="linear", align_corners=1>(curved, grid)
    b = LayerNormalization(last, row, row)
    c = InstanceNormalization(first, channel, channel)
}"""


def built(path, precision="fp32"):
    trtconv.build(path, path.with_suffix(".engine"), precision)
    return path.with_suffix(".engine")


def run(engine, inputs):
    return list(trtconv.Engine(engine)(inputs).values())


@pytest.mark.parametrize("name", ["mmdeploy-v1", "nvidia", "dcnv4"])
def test_foreign_node_builds_as_our_plugin(name, tmp_path):
    assert b"TrtconvDeform" in built(foreign.CASES[name].write(tmp_path / "m.onnx"), "fp16").read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("case", NODE_TESTS, ids=lambda case: case.name)
def test_onnx_node_test(case, tmp_path):
    inputs, outputs = foreign.write_node_test(case, tmp_path / "m.onnx")
    (got,) = run(built(tmp_path / "m.onnx"), inputs)
    np.testing.assert_allclose(got, outputs[0], rtol=case.rtol, atol=case.atol)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mmdeploy-v1", "mmcv-v2", "dcnv3", "dcnv4", "attention"])
def test_foreign_node(name, tmp_path):
    case = foreign.CASES[name]
    assert_same(run(built(case.write(tmp_path / "m.onnx")), case.inputs), [case.want])


@pytest.mark.gpu
def test_quantised_layers_are_int8_and_ours_is_fp16(tmp_path):
    inputs, want = foreign.quantised(tmp_path / "m.onnx")
    engine = built(tmp_path / "m.onnx", "fp16")
    layers = inspection.inspect(engine, ())["layers"]
    print(*layers, sep="\n")
    (plugin,) = (layer for layer in layers if layer["plugin"])
    assert "FP16" in plugin["inputs"][0]["format"]
    for name in ("first", "last"):
        formats = [
            layer["inputs"][0]["format"].upper()
            for layer in layers
            if name in (layer["name"], *layer["fused"]) and layer["type"] not in ("Reformat", "NoOp")
        ]
        assert formats
        assert all("INT8" in text for text in formats)
    assert_same(run(engine, inputs), [want], 1e-2)


@pytest.mark.gpu
def test_nodes_that_tensorrt_8_lacks(tmp_path):
    path = graphs.write(tmp_path / "m.onnx", NEWER_NODES, 20, row=(8,), channel=(3,))
    inputs = graphs.inputs_for(path)
    assert_same(run(built(path), inputs), ReferenceEvaluator(str(path)).run(None, inputs), 1e-4)
