"""tests/plugins/bindings_process.py holds the same settings against the bindings of TensorRT 10 and 11."""

import re

import numpy as np
import onnx
import pytest
from tritonclient.grpc import model_config_pb2

import trtconv
from tests.serving.packages import package
from tests.support import graphs, small_engine, stateful
from trtconv.building import backend
from trtconv.building.builder_settings import BuilderSettings
from trtconv.converter import load_converted
from trtconv.graph import pipeline
from trtconv.onnx_files.model_file import write_model
from trtconv.signature import specs_of

pytestmark = pytest.mark.skipif(not backend.installed_modules(), reason="needs TensorRT in this Python")
SHAPES = ("--shapes", "x:1x16x8x8,offset:1x2x8x8")


@pytest.fixture
def plain(tmp_path):
    text = "g (float[1,16,64,64] x) => (float[1,16,62,62] y, float[1,16,62,62] a) { a = Conv(x, w) y = Tanh(a) }"
    return graphs.write(tmp_path / "m.onnx", text, w=graphs.random_arrays(w=(16, 16, 3, 3))["w"] / 12)


@pytest.fixture
def rtx():
    if not backend.get_backend().is_rtx:
        pytest.skip("needs TensorRT-RTX")


@pytest.mark.parametrize(("size", "number"), [("2G", 2**31), (" 1.5 gib", 3 * 2**29), ("512MB", 2**29), (2**20, 2**20)])
def test_a_workspace_has_a_unit(size, number):
    assert BuilderSettings(size).workspace == number


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        *(({"workspace": size}, "the workspace is") for size in ("4096", 4, "-1G", "0M", "lots", 2.0**30, 2**64)),
        *(({"optimization_level": level}, "from 0 to 5") for level in (-1, 6, "3", True)),
        ({"hardware_compatibility": "ampere+"}, "must be one of 'ampere-plus'"),
        ({"fp16_io": True}, "need the precision fp16"),
    ],
)
def test_a_bad_value_is_refused(setting, message):
    with pytest.raises(trtconv.Error, match=message):
        trtconv.build("m.onnx", "m.engine", **setting)


def test_the_builder_gets_them(plain, tmp_path, rtx):
    def read_back(builder):
        BuilderSettings("3G", 1).apply(found, config := builder.create_builder_config())
        return config.get_memory_pool_limit(found.trt.MemoryPoolType.WORKSPACE), config.builder_optimization_level

    found = backend.get_backend()
    assert found.with_builder(read_back) == (3 * 2**30, 1)
    trtconv.build(plain, tmp_path / "m.engine", "fp16", workspace="1G", optimization_level=0, fp16_io=True)
    with pytest.raises(trtconv.Error, match=r"workspace limit.*--workspace"):
        trtconv.build(plain, tmp_path / "m.engine", "fp16", workspace="1M")


@pytest.mark.parametrize("setting", [{"version_compatible": True}, {"hardware_compatibility": "ampere-plus"}])
def test_what_a_tensorrt_lacks_is_refused_by_name(plain, tmp_path, setting, rtx):
    with pytest.raises(trtconv.Error, match=f"RTX .* does not have --{next(iter(setting)).replace('_', '-')}"):
        trtconv.build(plain, tmp_path / "m.engine", **setting)
    assert not (tmp_path / "m.engine").exists()


def test_fp16_inputs_and_outputs_change_no_result(plain, tmp_path):
    x, results = graphs.inputs_for(plain)["x"].astype(np.float16), {}
    for dtype in (np.float16, np.float32):
        pipeline.make_for_engine(model := load_converted(plain), pipeline.Settings("fp16", fp16_io=dtype is np.float16))
        write_model(model, tmp_path / "typed.onnx")
        onnx.checker.check_model(tmp_path / "typed.onnx", full_check=True)
        results[dtype] = graphs.onnx_runtime(tmp_path / "typed.onnx", {"x": x.astype(dtype)})
        assert {array.dtype.type for array in results[dtype]} == {dtype}
    # ONNX Runtime skips the rounding between two casts.
    assert np.array_equal(results[np.float16], np.float16(results[np.float32]))


def test_what_a_layer_has_in_fp32_stays(tmp_path):
    text = """g (float[1,4,8,8] x, float[1,5,5,2] grid) => (float[1,4,5,5] y, float[1,4,5,5] z) {
        y = GridSample(x, grid) ["kept"] z = Sin(y) }"""
    model = load_converted(graphs.write(tmp_path / "m.onnx", text))
    lines = pipeline.make_for_engine(model, pipeline.Settings("fp16", ["kept"], fp16_io=True))
    specs = specs_of((*model.graph.inputs, *model.graph.outputs))
    assert specs["grid"].dtype == specs["z"].dtype == np.float32
    assert any("stay in FP32" in line and "'grid'" in line and "'z'" in line for line in lines)


def test_a_state_keeps_its_type(tmp_path):
    pipeline.make_for_engine(
        model := load_converted(stateful.write_model(tmp_path)), pipeline.Settings("fp16", fp16_io=True)
    )
    specs = specs_of((*model.graph.inputs, *model.graph.outputs))
    assert specs["sum__state"].dtype == specs["sum__next"].dtype == np.float32


def test_a_package_has_each_profile(tmp_path):
    model, least = small_engine.write_model(tmp_path), ("--min-shapes", "x:1x16x4x4,offset:1x2x4x4")
    wide, deep = (("--max-shapes", f"x:{n}x16x{side}x4,offset:{n}x2x{side}x4") for n, side in ((2, 32), (16, 8)))
    config = package(model, tmp_path / "out", *least, *wide, *deep)
    assert list(config.instance_group[0].profile) == ["0", "1"] and list(config.input[0].dims) == [-1, 16, -1, 4]
    flags = r"--profile=0 --minShapes=x:1x16x4x4.* --maxShapes=x:2x16x32x4\S* --profile=1 .* --maxShapes=x:16x16x8x4"
    assert re.search(flags, (tmp_path / "out/build-engine.sh").read_text())
    with pytest.raises(trtconv.Error, match="a batch that no profile holds"):
        package(model, tmp_path / "batched", *least, *wide, *deep, "--max-batch", 8)


def test_a_package_passes_them_on(plain, tmp_path):
    options = "--workspace 2G --optimization-level 5 --version-compatible --hardware-compatibility ampere-plus"
    config = package(plain, tmp_path / "out", *options.split(), "--precision", "fp16", "--fp16-io")
    assert {tensor.data_type for tensor in (*config.input, *config.output)} == {model_config_pb2.TYPE_FP16}
    flags = "--versionCompatible --memPoolSize=workspace:2048 --builderOptimizationLevel=5"
    assert f"{flags} --hardwareCompatibilityLevel=ampere+" in (tmp_path / "out/build-engine.sh").read_text()
    assert "--backend-config=tensorrt,version-compatible=true" in (tmp_path / "out/start.sh").read_text()
    with pytest.raises(trtconv.Error, match="without plugins, and this one has 'dcn'"):
        package(small_engine.write_model(tmp_path), tmp_path / "other", *SHAPES, "--version-compatible")
