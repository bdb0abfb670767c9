import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver

import trtconv
from tests.support import graphs, small_engine
from tests.support.graphs import assert_same
from tests.support.small_engine import case
from trtconv import inspection, limits
from trtconv.building.backend import get_backend
from trtconv.device import cuda
from trtconv.device.device_array import DeviceArray, upload
from trtconv.onnx_files.model_file import load_model, write_model
from trtconv.selftest import checks

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return small_engine.build(tmp_path_factory.mktemp("engine"))


def on_device(inputs):
    return {name: upload(array) for name, array in inputs.items()}


def test_repeated_calls_replay_a_graph_and_give_the_same_bits(path):
    engine = trtconv.Engine(path)
    inputs, want = case()
    results = [engine(**inputs)["y"] for _ in range(4)]
    assert_same(results[:1], [want])
    assert all(np.array_equal(result, results[0]) for result in results)
    assert engine._pool.graph_count() == 1
    inputs, want = case(seed=1)
    assert_same([engine(inputs)["y"]], [want])


def test_untidy_arrays_give_the_same_result(path):
    inputs, want = case()
    untidy = {"x": np.asfortranarray(inputs["x"].astype(">f8")), "offset": inputs["offset"].tolist()}
    assert_same([trtconv.Engine(path.read_bytes())(untidy)["y"]], [want])


def test_device_arrays_stay_on_the_device_and_are_not_overwritten(path):
    engine = trtconv.Engine(path)
    cases = [case(seed=seed) for seed in range(24)]
    results = [engine(on_device(inputs))["y"] for inputs, _ in cases]
    assert all(isinstance(result, DeviceArray) for result in results)
    assert_same([np.asarray(result) for result in results], [want for _, want in cases])


def test_the_callers_stream_outputs_and_capture(path):
    engine, (inputs, want) = trtconv.Engine(path), case()
    inputs, target = on_device(inputs), upload(np.zeros_like(want))
    with cuda.Context.current():
        stream = cuda.check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        first = [engine(inputs, stream=stream)["y"].numpy() for _ in range(3)]
        cuda.check(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
        assert engine(inputs, stream=stream, outputs={"y": target})["y"] is target
        graph = cuda.check(driver.cuGraphInstantiate(cuda.check(driver.cuStreamEndCapture(stream)), 0))
        cuda.check(driver.cuGraphLaunch(graph, stream))
        cuda.check(driver.cuStreamSynchronize(stream))
    assert_same(first, [want] * 3)
    assert np.array_equal(target.numpy(), first[0])


def test_arrays_that_start_anywhere(path):
    """TensorRT wants multiples of 256 bytes."""

    def shifted(array, floats):
        block = upload(np.concatenate([np.zeros(floats, np.float32), array.ravel()]))
        interface = block.__cuda_array_interface__
        interface |= {"shape": array.shape, "data": (interface["data"][0] + 4 * floats, False)}
        return SimpleNamespace(block=block, __cuda_array_interface__=interface)

    engine, (inputs, want) = trtconv.Engine(path), case()
    for floats in (1, 4, 4, 4, 64):
        target = shifted(np.zeros_like(want), floats)
        engine({name: shifted(array, floats) for name, array in inputs.items()}, outputs={"y": target})
        assert not target.block.numpy()[:floats].any()
        assert_same([target.block.numpy()[floats:].reshape(want.shape)], [want])


def test_an_engine_keeps_its_shape_limits(tmp_path):
    model = load_model(small_engine.write_model(tmp_path))
    limits.record(model, [limits.Limit(("!=", ("size", "x", 2), 5))])
    write_model(model, tmp_path / "limited.onnx")
    trtconv.build(tmp_path / "limited.onnx", tmp_path / "m.engine", shapes=small_engine.PROFILES)
    assert inspection.inspect(tmp_path / "m.engine", ())["limits"] == ["x.shape[2] != 5"]
    with pytest.raises(trtconv.Error, match="shape limits"):
        trtconv.Engine(tmp_path / "m.engine")(case(height=5)[0])


def test_the_full_doctor_fails_on_a_planted_value(tmp_path, monkeypatch):
    arrays = dict(np.load(checks.CASES / "deform_conv.npz"))
    arrays["out_output"].flat[7] += 0.01
    np.savez(tmp_path / "deform_conv.npz", **arrays)
    shutil.copy(checks.CASES / "deform_conv.onnx", tmp_path)
    monkeypatch.setattr(checks, "CASES", tmp_path)
    (outcome,) = checks.run_checks(get_backend(), [checks.Check("planted", "deform_conv", "fp32")])
    assert (outcome.status, outcome.detail) == ("failed", "the error is above 2e-05")


def test_many_threads_with_many_shapes(path):
    engine = trtconv.Engine(path, contexts=3)
    cases = [case(1 + seed % 3, 4 + seed % 2, 8, seed) for seed in range(24)]

    def call(index):
        inputs, want = cases[index % len(cases)]
        assert_same([engine(inputs)["y"]], [want])

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(1500)))
    assert len(engine._pool._idle) <= 3


def test_mistakes_are_named_and_harm_nothing(path):
    engine, (inputs, want) = trtconv.Engine(path), case()
    for change, message in [
        ({"x": np.zeros((2, 15, 8, 8))}, r"'x' has shape 2x15x8x8, but the model takes \?x16"),
        ({"x": np.zeros((33, 16, 8, 8))}, "outside the engine's profile of 1x16x1x1 to 32x16x32x32"),
        ({"offset": np.zeros((2, 2, 7, 8))}, r"offset has shape \[2, 2, 7, 8\], but \[2, 2, 8, 8\]"),
        ({"x": upload(inputs["x"].astype(np.float16))}, "holds float16"),
        ({"z": 1}, "no input 'z'"),
    ]:
        with pytest.raises(trtconv.Error, match=message):
            engine(inputs | change)
    with pytest.raises(trtconv.Error, match="'offset' is missing"):
        engine(x=inputs["x"])
    assert_same([engine(inputs)["y"]], [want])
    assert engine.healthy()


def test_a_damaged_engine_is_refused(path):
    plan = path.read_bytes()
    start = plan.index(b"TCNV")
    with pytest.raises(trtconv.Error, match="cannot load"):
        trtconv.Engine(plan[: len(plan) // 2])
    with pytest.raises(trtconv.Error, match="cannot load"):
        trtconv.Engine(plan[:16] + bytes(start))


def test_an_engine_of_another_version_is_refused(path):
    plan = bytearray(path.read_bytes())
    plan[8] ^= 1  # The version of TensorRT's format.
    with pytest.raises(trtconv.Error, match=r"only on the TensorRT version .* TensorRT says: .*[Vv]ersion"):
        trtconv.Engine(bytes(plan))


def test_doctor_runs_its_engine():
    done = subprocess.run([sys.executable, "-m", "trtconv", "doctor"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "with the right result" in " ".join(done.stdout.split())


def test_an_output_whose_shape_depends_on_the_data(tmp_path):
    model = graphs.write(tmp_path / "m.onnx", "g (float[6] x) => (int64[1,k] y) { y = NonZero(x) }")
    trtconv.build(model, tmp_path / "m.engine")
    engine = trtconv.Engine(tmp_path / "m.engine")
    for values in ([1, 0, 0, 2, 0, 3], [0, 1, 0, 0, 0, 0], [0] * 6, [1] * 6):
        assert engine(x=np.float32(values))["y"].tolist() == [np.nonzero(values)[0].tolist()]


def test_inside_a_pycuda_context(path):
    pytest.importorskip("pycuda")
    script = f"""
import pycuda.autoinit, pycuda.driver, pycuda.gpuarray, numpy as np, trtconv
from tests.support.small_engine import case
engine, (inputs, want), stream = trtconv.Engine({str(path)!r}), case(), pycuda.driver.Stream()
inputs = {{name: pycuda.gpuarray.to_gpu(array) for name, array in inputs.items()}}
y = pycuda.gpuarray.empty(want.shape, np.float32)
for _ in range(3):
    engine(inputs, stream=stream, outputs={{"y": y}})
stream.synchronize()
assert np.allclose(y.get(), want, atol=1e-4)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_bench(path, tmp_path):
    command = [sys.executable, "-m", "trtconv", "bench", path, "--seconds", "0.05", "--json", tmp_path / "b.json"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "b.json").read_text())
    assert report["shapes"]["x"] == [2, 16, 8, 8]
    assert all(0 < report[kind]["p50_ms"] <= report[kind]["p99_ms"] for kind in ("on_device", "with_copies"))
    assert any("dcn" in layer["name"] for layer in report["layers"])
    assert sum(report["shares"].values()) == pytest.approx(1) and report["context_bytes"] > 0
    assert ["dcn" in layer["name"] for layer in report["layers"] if layer["kind"] == "plugin"] == [True]
    ((name, (kernel,)),) = report["kernels"].items()
    assert name in [layer["name"] for layer in report["layers"]] and kernel.split()[0] in done.stdout
