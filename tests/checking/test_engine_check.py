"""The verdict. The CPU runner stands where the engine would, on graphs with planted faults and with real rounding."""

import hashlib
import json
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import trtconv
from tests.support import graphs, small_engine, stateful
from trtconv import builder, cli, signature
from trtconv.building import backend
from trtconv.checking import example_file, references
from trtconv.checking.engine_check import EngineCheck
from trtconv.checking.mismatch import kinds_of
from trtconv.converter import load_converted
from trtconv.runtime import rows
from trtconv.runtime.loading import load_runnable

needs_tensorrt = pytest.mark.skipif(not backend.installed_modules(), reason="needs TensorRT in this Python")
NETWORK = """g (float[n,4,8,8] x) => (float[n,4,16,16] y) {
    a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) y = Resize<mode="linear">(b, "", twice) }"""
DETECTOR = """g (float[n,4,8,8] x) => (float[n,k] scores, float[n,k,4] boxes, int64[n,k] places) {
    a = Conv<pads=[1,1,1,1]>(x, w) flat = Reshape(a, rows) all = Transpose<perm=[0,2,1]>(flat)
    best = ReduceMax<keepdims=0>(all, last) scores, places = TopK(best, k)
    column = Unsqueeze(places, last) boxes = GatherND<batch_dims=1>(all, column) }"""
WEIGHTS = {"w": (4, 4, 3, 3), "twice": np.float32([1, 1, 2, 2]), "rows": [0, 4, 64], "last": [2], "k": [20]}
X = graphs.random_arrays(1, x=(2, 4, 8, 8))
NANS = "b = Relu(a)", "b = Sqrt(a)"
MISREAD = '"linear"', '"nearest"'
WRONG_KERNEL = "a = Conv<pads=[1,1,1,1]>(x, w)", "v = Transpose<perm=[0,1,3,2]>(w) a = Conv<pads=[1,1,1,1]>(x, v)"
ROUNDS = "b = Relu(a)", "c = Relu(a) half = Cast<to=10>(c) b = Cast<to=1>(half)"
RANDOM = "b = Relu(a)", "c = RandomNormalLike(a) b = Add(a, c)"
REORDERS = (
    "scores, places = TopK(best, k)",
    "s, p = TopK(best, k) scores = Gather<axis=1>(s, mix) places = Gather<axis=1>(p, mix)",
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text, *changes, **weights):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return graphs.write(name, text, **WEIGHTS | {"mix": np.random.default_rng(0).permutation(20)} | weights)


def exported(text=NETWORK, *changes, noise=0.0):
    """m.onnx, and its example."""
    outputs = load_runnable(write("m.onnx", text, *changes))(X)
    example_file.write("m.onnx", X | outputs, dict.fromkeys(outputs, noise))
    return text


def running(text, *changes, **weights):
    return lambda: load_runnable(write("engine.onnx", text, *changes, **weights))


def unwanted():
    pytest.fail("it built a second engine")


def refusing():
    raise trtconv.Error("TensorRT cannot run this engine here.")


def check(precision, engine, fp32=unwanted, inputs=None, expected=None, warns=None):
    model = load_converted("m.onnx")
    found = (
        references.of_inputs(inputs, expected, model, [{}]) if inputs else references.of_example("m.onnx", model, [{}])
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = EngineCheck("m.onnx", precision, found).run(engine, fp32)
    assert [warns in str(each.message) for each in caught] == [True] * bool(warns), caught[0].message
    return report


def test_rounding_passes_without_a_second_engine():
    report = check("fp16", running(exported(), ROUNDS))
    assert report.checked
    assert report.summary.startswith("Checked on the example: the engine matches PyTorch. At worst, 'y' differs by 0.0")


def test_a_nan_is_an_error_at_once():
    command = "trtconv compare m.onnx --inputs m.example.npz --expected m.example.npz --precision fp16 --fix"
    with pytest.raises(trtconv.Error, match=rf"(?s)'y' has NaN in \d+ of its 2048 elements.*{command}.*--no-check"):
        check("fp16", running(exported(), NANS))


@pytest.mark.parametrize("inputs", [None, X], ids=["example", "inputs"])
@pytest.mark.parametrize("fault", [MISREAD, WRONG_KERNEL], ids=["misread", "kernel"])
def test_a_finite_mismatch_is_an_error_only_if_fp32_shows_it_too(fault, inputs):
    wrong, right = running(exported(), fault), running(NETWORK)
    with pytest.raises(trtconv.Error, match=r"(?s)'y' differs by \d+%.*trtconv doctor --full"):
        check("fp32", wrong, inputs=inputs)
    with pytest.raises(trtconv.Error, match="An FP32 engine shows it too"):
        check("fp16", wrong, wrong, inputs)
    report = check("fp16", wrong, right, inputs, warns="--precision fp16 --fix")
    assert f"differs from {'ONNX Runtime' if inputs else 'PyTorch'}. At worst" in report.summary
    assert check("bf16", wrong, refusing, inputs, warns="No FP32 engine could tell").checked


def test_reordered_detections_pass_and_wrong_ones_do_not():
    assert "matches PyTorch" in check("fp32", running(exported(DETECTOR), REORDERS)).summary
    assert "matches PyTorch" in check("fp32", running(DETECTOR, REORDERS, k=[20], mix=np.arange(19))).summary
    with pytest.raises(trtconv.Error, match=r"'boxes' has no match for \d+% of its rows"):
        check("fp32", running(DETECTOR, WRONG_KERNEL))
    # Nothing says how near the ties of other inputs are.
    assert check("fp32", running(DETECTOR, WRONG_KERNEL), inputs=X, warns="A near tie").checked


def test_a_near_tie_in_one_output_excuses_the_others_of_that_selection():
    outputs = load_runnable(write("m.onnx", DETECTOR))(X)
    example_file.write("m.onnx", X | outputs, {"scores": 0, "boxes": 0, "places": 0.5})
    assert "'scores', 'boxes', 'places' were not checked" in check("fp32", running(DETECTOR, WRONG_KERNEL)).summary


def test_random_outputs_are_checked_only_for_nans():
    report = check("fp32", running(exported(NETWORK, RANDOM), MISREAD))
    assert "The values of 'y' were not checked, since random numbers" in report.summary
    with pytest.raises(trtconv.Error, match="NaN"):
        check("fp32", running(NETWORK, NANS))


def test_what_pytorch_gives_too_is_no_fault():
    assert "matches PyTorch" in check("fp16", running(exported(NETWORK, NANS), NANS)).summary
    assert "were not checked" in check("fp32", running(exported(noise=0.5), MISREAD)).summary
    assert "were not checked" in check("fp32", running(exported(noise=np.inf), NANS)).summary


def test_a_step_of_int8_is_rounding():
    pair = "b = Relu(a)", "q = QuantizeLinear(a, step, zero) b = DequantizeLinear(q, step, zero)"
    outputs = load_runnable(write("m.onnx", NETWORK, pair, step=np.float32(2), zero=np.int8(0)))(X)
    example_file.write("m.onnx", X | outputs, {"y": 0})
    assert "matches PyTorch" in check("int8", running(NETWORK, pair, step=np.float32(2.1), zero=np.int8(0))).summary
    with pytest.raises(trtconv.Error, match="FP32 engine shows it too"):
        check("int8", *[running(NETWORK, WRONG_KERNEL)] * 2)


def test_an_engine_that_does_not_load_here_is_not_checked():
    exported()
    assert check("fp16", refusing).summary == "The engine was not checked: TensorRT cannot run this engine here."


def test_an_engine_that_fails_to_run_is_wrong():
    with pytest.raises(trtconv.Error, match=r"is wrong.*cannot run"):
        check("fp16", running(exported(), ("b = Relu(a)", "s = Shape(a) t = Add(s, s) b = Reshape(a, t)")))


@pytest.mark.parametrize("end", [end for end in vars(signature).values() if str(end).endswith("__overflow")])
def test_no_flag_is_taken_for_a_failure_to_run(end):
    with pytest.raises(rows.Overflow):
        rows.trim_rows({f"layer{end}": np.int32([1])})


def test_counts_and_flags_are_not_compared():
    flag = "places) {", "places, int64[n,k] top__overflow) {"
    assert list(
        kinds_of(load_converted(write("m.onnx", DETECTOR, flag, (" }", " top__overflow = Neg(places) }"))))
    ) == ["scores", "boxes", "places"]


def test_an_overflow_says_nothing_of_the_engine():
    flag = (
        "y) {",
        "y, int32[1] layer__overflow) { s = Shape<end=1>(x) n = Sub(s, one) layer__overflow = Cast<to=6>(n)",
    )
    engine = running(exported(), flag, one=[1])
    assert "not checked: on m.example.npz, layer 'layer' needs 1 rows" in check("fp16", engine).summary
    report = check("fp16", engine, inputs=[X, {"x": X["x"][:1]}])
    assert report.checked and "1 did not run: on input 0, layer" in report.summary


def test_a_frame_without_its_state_is_a_first_frame(tmp_path):
    stateful.write_model(tmp_path).rename("m.onnx")
    x, y = stateful.Stream(0).frame()
    report = check("fp32", lambda: load_runnable("m.onnx"), inputs={"x": x}, expected={"y": y})
    assert report.summary.endswith("matches the expected outputs. At worst, 'y' differs by 0%.")


def test_without_a_reference_only_a_nan_counts():
    foreign = "b = Relu(a)", "b = other.TheirPlugin(a)"
    write("m.onnx", NETWORK, foreign)
    assert "there are no --expected outputs" in check("fp32", running(NETWORK, MISREAD), inputs=X).summary
    with pytest.raises(trtconv.Error, match="NaN"):
        check("fp32", running(NETWORK, NANS), inputs=X)
    assert check("fp32", running(NETWORK), inputs={"x": X["x"] * np.nan}).checked
    with pytest.raises(trtconv.Error, match="against the expected outputs"):
        check("fp32", running(NETWORK, MISREAD), inputs=X, expected=running(NETWORK)()(X))


def test_our_nodes_get_a_reference_without_pytorch(tmp_path):
    inputs, want = small_engine.case()
    np.savez("in.npz", **inputs)
    script = f"""
import sys, numpy
from trtconv.checking.references import of_inputs
from trtconv.converter import load_converted
found = of_inputs("in.npz", None, load_converted({str(small_engine.write_model(tmp_path))!r}), [{{}}])
found.start()
numpy.save("y.npy", found.expected(found.cases[0])["y"])
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
    graphs.assert_same([np.load("y.npy")], [want])


def with_header(header):
    np.savez("m.example.npz", **dict(np.load("m.example.npz")) | {"trtconv.example": np.array(json.dumps(header))})


def test_the_format_of_version_1():
    exported()
    digest = hashlib.sha256(Path("m.onnx").read_bytes()).hexdigest()
    with_header({"version": 1, "model_sha256": digest, "noise": {"y": 0.25, "z": None}, "later": 1})
    assert example_file.find("m.onnx").noise == {"y": 0.25, "z": np.inf}


@pytest.fixture
def build(monkeypatch, capfd):
    """The command, with a real build, as it goes where there is a GPU. It gives the last line."""
    if not builder.cuda.has_gpu():
        monkeypatch.setattr(builder, "cuda", SimpleNamespace(has_gpu=lambda: True))

    def command(options="", engine=None, status=0):
        monkeypatch.setattr(builder, "_loaded", lambda _: (engine or running(NETWORK))())
        line = f"trtconv build m.onnx -o m.engine --conv3d keep {'--shapes x:2x4x8x8' * ('shapes' not in options)}"
        monkeypatch.setattr(sys, "argv", f"{line} {options}".split())
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capfd.readouterr()
        assert stop.value.code == status, err
        return err if status else out.splitlines()[-1]

    exported()
    return command


@needs_tensorrt
def test_the_earlier_engine_stays(build):
    Path("m.engine").write_text("earlier")
    assert "Building an FP32 engine too" in build("--precision fp16", running(NETWORK, MISREAD), status=2)
    assert Path("m.engine").read_text() == "earlier"
    assert "not checked: --no-check" in build("--no-check", unwanted)
    assert Path("m.engine").read_bytes()[1:4] == b"trt"
    assert build() == "Checked on the example: the engine matches PyTorch. At worst, 'y' differs by 0%."


@needs_tensorrt
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: Path("m.example.npz").unlink(), "there is no m.example.npz"),
        (lambda: write("m.onnx", NETWORK, MISREAD), "m.onnx has changed since m.example.npz was written"),
        (lambda: Path("m.onnx.data").write_text("other weights"), "has changed"),
        (lambda: np.savez("m.example.npz", **X), "is not from `trtconv export`"),
        (lambda: Path("m.example.npz").write_bytes(Path("m.example.npz").read_bytes()[:900]), "is damaged"),
        (lambda: with_header([]), "is damaged"),
        (lambda: with_header({"version": 2}), "needs a newer trtconv"),
    ],
)
def test_the_last_line_says_why_the_example_was_not_used(build, change, reason):
    change()
    line = build(engine=unwanted)
    assert line.startswith("The engine was not checked: ") and reason in line and "--inputs" in line


@needs_tensorrt
def test_inputs_must_fit_the_profile_and_the_example_need_not(build):
    assert "not checked: the example's 'x' is outside the engine's profile" in build("--shapes x:5x4x8x8", unwanted)
    assert "outside the engine's profile" in build("--shapes x:5x4x8x8 --inputs m.example.npz", unwanted, status=2)
    assert "need the inputs" in build("--expected m.example.npz", status=2)
    assert "matches the expected outputs" in build("--inputs m.example.npz --expected m.example.npz")


@needs_tensorrt
@pytest.mark.skipif(builder.cuda.has_gpu(), reason="needs a machine without a GPU")
def test_without_a_gpu(capfd):
    exported()
    assert not trtconv.build("m.onnx", "m.engine", shapes={"x": (2, 4, 8, 8)}).checked
    assert capfd.readouterr().err.endswith("The engine was not checked: there is no GPU to run it on.\n")
