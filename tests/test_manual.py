"""The manual's examples, as they are written. Each runs in a folder that holds the files and modules that it names."""

import itertools
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import typer

import trtconv
import trtconv_torch
from tests.support import graphs
from trtconv import cli
from trtconv.building import backend
from trtconv.device import cuda

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULE = """
import torch, torchvision

class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.dcn = torch.nn.Conv2d(8, 18, 3, padding=1), torchvision.ops.DeformConv2d(8, 2, 3, padding=1)

    def forward(self, x):
        return self.dcn(x, self.offset(x))

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = torch.nn.ModuleDict({"layer4": torch.nn.Conv2d(3, 8, 1)}), Head()

    def forward(self, x):
        return {"y": self.head(self.backbone["layer4"](x))}

def factory():
    return Model(), (torch.randn(1, 3, 8, 8),)
"""
DETECTOR = """g (float[1,8,6,6] x) => (float[1,8,6,6] boxes) {
    ["head/relu"] scores = Relu(x)
    ["nms"] boxes = mmdeploy.TheirNMS(scores)
}"""
# These need another library, or never end. Their options are checked here, and other tests run them.
ONLY_PARSED = re.compile("libtheirs|trtconv serve")
NEEDS_A_GPU = re.compile(r"trtconv (run|bench) \w+\.engine|Engine\(|engine\(")
BUILDS = re.compile(r"trtconv[ .]build")
needs_tensorrt = pytest.mark.skipif(not backend.installed_modules(), reason="needs TensorRT in this Python")


def blocks(language):
    for page in PAGES:
        for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
            yield page.stem, text


def command_cases():
    """A block's commands may follow from each other, so they run together unless some need a GPU."""
    for page, block in blocks("sh"):
        lines = [line for line in block.replace("\\\n", "").splitlines() if line.startswith("trtconv ")]
        for text in lines if NEEDS_A_GPU.search(block) or not lines else ["\n".join(lines)]:
            marks = (
                [pytest.mark.gpu, needs_tensorrt]
                if NEEDS_A_GPU.search(text)
                else [needs_tensorrt] * bool(BUILDS.search(text))
            )
            yield pytest.param(text, id=f"{page}: {text[:50]}", marks=[] if ONLY_PARSED.search(text) else marks)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "module.py").write_text(MODULE)
    model, (x,) = runpy.run_path(str(folder / "module.py"))["factory"]()
    trtconv_torch.export(model, (x,), folder / "model.onnx", dynamic_shapes={"x": [0, 2, 3]})
    return model, x, (folder / "model.onnx").read_bytes()


@pytest.fixture
def names(exported, tmp_path, monkeypatch):
    """Fills the folder, and gives the variables that the examples take for granted."""
    model, x, file = exported
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("package").mkdir()
    Path("package/module.py").write_text(MODULE)
    for name in ("model.onnx", "theirs.onnx"):
        Path(name).write_bytes(file)
    for name in ("in.npz", "a.npz", "b.npz"):
        np.savez(name, x=x.numpy())
    graphs.write("detector.onnx", DETECTOR)
    shapes = dict(smallest=(1, 3, 8, 8), usual=(1, 3, 8, 8), largest=(8, 3, 512, 512))
    return dict(
        model=model, x=x, array=x.numpy(), **shapes, np=np, torch=torch, trtconv=trtconv, trtconv_torch=trtconv_torch
    )


def build_if_needed(text, names):
    if NEEDS_A_GPU.search(text) and not BUILDS.search(text):
        trtconv.build(
            "model.onnx", "model.engine", shapes={"x": [names[key] for key in ("smallest", "usual", "largest")]}
        )


@pytest.mark.parametrize("text", list(command_cases()))
def test_commands(text, names, monkeypatch):
    if "build model.onnx" in text and "-shapes" not in text:
        trtconv_torch.export(names["model"], (names["x"],), "model.onnx")
    for line in text.splitlines():
        arguments = shlex.split(re.sub(r"\|[^\]]*|[\[\]]", "", line), comments=True)  # Of [a | b], it takes a.
        if ONLY_PARSED.search(line):
            parsed = typer.main.get_command(cli.app).commands[arguments[1]].make_context(arguments[1], arguments[2:])
            assert arguments[2] in map(str, parsed.params.values())
            continue
        build_if_needed(line, names)
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert stop.value.code == 0, line
        for option, value in itertools.pairwise(arguments):
            assert option not in ("-o", "--json", "--html") or Path(value).exists()


def run_example(page, words, names):
    (text,) = [text for name, text in blocks("python") if name == page and words in text]
    build_if_needed(text, names)
    lines = [line for line in text.splitlines() if cuda.has_gpu() or not NEEDS_A_GPU.search(line)]
    exec("\n".join(lines), names)
    return SimpleNamespace(**names)


def assert_file_matches(path, model, x):
    with torch.no_grad():
        graphs.assert_same(graphs.ours(path, {"x": x.numpy()}), [model(x)["y"].numpy()])


@needs_tensorrt
def test_the_readme(tmp_path, monkeypatch):
    """It must run as it stands, so it gets no files and no variables."""
    monkeypatch.chdir(tmp_path)
    found = run_example("README", "export", {})
    assert found.report.passed and isinstance(found.fast, torch.nn.Module)
    if torch.cuda.is_available():
        graphs.assert_same([found.y.cpu().numpy()], [found.model(found.x, found.offset).detach().numpy()], 5e-3)
    assert b"TrtconvDeformConv" in Path("model.engine").read_bytes()


@needs_tensorrt
def test_building(names):
    run_example("building", "build", names)
    assert b"TrtconvDeformConv" in Path("model.engine").read_bytes()


@pytest.mark.gpu
@needs_tensorrt
def test_running(names):
    got = run_example("runtime", "trtconv.Engine", names).y
    graphs.assert_same([got], graphs.ours("model.onnx", {"x": names["array"]}))


@pytest.mark.slow
@needs_tensorrt
def test_compiling(names):
    assert isinstance(run_example("compiling", "compile", names).fast, torch.nn.Module)


def test_exporting(names):
    Path("model.onnx").unlink()
    run_example("exporting", "dynamic_shapes", names)
    assert_file_matches("model.onnx", names["model"], torch.randn(2, 3, 5, 9))


def test_exporting_for_pytorch_1(names):
    Path("theirs.onnx").unlink()
    sys.path.insert(0, str(ROOT / "export"))
    run_example("exporting", "trtconv_legacy", names)
    assert_file_matches("theirs.onnx", names["model"], torch.randn(2, 3, 8, 8))


def test_a_layer_of_your_own(names):
    class MyLayer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = torch.nn.Parameter(torch.randn(2, 3, 3, 3))

    run_example("exporting", "register_layer", {**names, "MyLayer": MyLayer})
    trtconv_torch.export(MyLayer(), (names["x"], torch.zeros(1, 18, 8, 8)), "own.onnx")
    assert graphs.op_types("own.onnx") == ["TrtconvDeformConv"]


def test_point_clouds(names):
    with torch.no_grad():
        grid = run_example(
            "point-clouds", "voxelize", {**names, "points": torch.randn(1, 50, 4), "count": torch.tensor([40])}
        ).grid
    assert grid.shape == (1, 32, 21, 720, 720)


def test_training(names):
    run_example("training", "accelerate", names)
    assert names["model"].head.offset.weight.grad.any()


def test_minkowski_engine(names):
    with mock.patch.dict(sys.modules):
        assert run_example("minkowski-engine", "install", names).ME.MinkowskiConvolution(
            2, 4, 3, dimension=3
        ).kernel.shape == (27, 2, 4)


def test_comparing(names):
    assert run_example("comparing", "fix=True", names).report.passed
    graphs.write("detr.onnx", "g (float[1,1,4] x) => (float[1,1,4] boxes) { boxes = Relu(x) }")
    assert run_example("comparing", "Boxes(", names | {"frames": [{"x": [[[1, 2, 30, 40]]]}]}).report.passed
    dice = run_example("comparing", "def dice", names).dice
    assert dice([{"logits": np.eye(2)[[1, 1, 0]]}], [{"labels": np.array([1, 0, 0])}]) == 2 / 3


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", linked.read_text().replace("`", ""), re.MULTILINE)
            ]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
