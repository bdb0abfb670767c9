"""The engines are real. Without a GPU, the CPU runner takes the calls on the file that they were built from."""

import copy
import runpy
import shutil
import statistics
import time

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import trtconv
import trtconv_torch
from trtconv.building import backend
from trtconv.converter import load_converted
from trtconv.device import cuda
from trtconv.runtime.cpu import CpuModel
from trtconv_torch import SparseTensor
from trtconv_torch.compiling import compiler

pytestmark = pytest.mark.skipif(not backend.installed_modules(), reason="needs TensorRT in this Python")
SOURCE = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0))
    def forward(self, x):
        return x * self.weight + 1 if len(x) < 9 else x
"""
DYNAMIC = {"dynamic_shapes": {"x": [0]}, "shapes": {"x": ((1, 4), (2, 4), (8, 4))}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/engines"


@pytest.fixture
def compile_for(device, monkeypatch):
    if device == "cpu":
        graphs, build = [], compiler.build
        monkeypatch.setattr(compiler, "build", lambda *a, **k: graphs.append(load_converted(a[0])) or build(*a, **k))
        monkeypatch.setattr(compiler, "Engine", lambda *_, **__: CpuModel(graphs[0]))
        monkeypatch.setattr(compiler, "_device_of", lambda _: None)
    return trtconv_torch.compile


@pytest.mark.filterwarnings("ignore:the file is right only within")
def test_a_weight_and_a_line_miss_the_cache_and_a_moved_line_does_not(tmp_path, monkeypatch):
    def is_cached(source=SOURCE, name="model.py", **options):
        (tmp_path / name).write_text(source)
        model = runpy.run_path(str(tmp_path / name))["Model"]()
        return trtconv_torch.compile(model, torch.randn(2, 4), **DYNAMIC | options).cached

    assert not is_cached()
    same = {"precision": "fp32", "progress": False, "keep_fp32": [], "shapes": {"x": [[1, 4], [2, 4], [8, 4]]}}
    with monkeypatch.context() as patch:
        patch.delattr(compiler.exporter, "export")  # A hit needs only the trace.
        assert is_cached(f"# Moved, and on another example.\n{SOURCE}", "other.py", **same)
    assert not is_cached(SOURCE.replace("arange(4.0)", "arange(4.0) * 1.001"))
    assert not is_cached(SOURCE.replace("+ 1", "- 1"))


def test_a_setting_misses_it_and_a_damaged_entry_is_built_again(folder):
    def is_cached(**options):
        return trtconv_torch.compile(nn.ReLU(), torch.ones(4), check=False, **options).cached

    assert not is_cached(cache=False) and not folder.exists()
    assert not is_cached()
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert not is_cached() and entry.read_bytes()[33:36] == b"trt"
    (record,) = folder.with_name("traces").iterdir()
    record.write_bytes(record.read_bytes()[:-1])
    assert is_cached()  # By its graph.
    assert not is_cached(optimization_level=1)


class Deformable(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.dcn = nn.Conv2d(8, 18, 3, padding=1), torchvision.ops.DeformConv2d(8, 8, 3, padding=1)

    def forward(self, x, gain=1.0):
        y = self.dcn(x, self.offset(x)) * gain
        return {"y": y, "more": (y.flatten(1).argmax(1), None)}


@torch.no_grad()
def test_a_deformable_model(compile_for, device):
    model, x = Deformable(), torch.randn(3, 8, 6, 6)
    shapes = [{"x": ((1, 8, 6, 6), (2, 8, 6, 6), (4, 8, 6, 6))}, {"x": (9, 8, 6, 6)}]
    fast = compile_for(model, (x[:2],), dynamic_shapes={"x": [0]}, shapes=shapes, kwargs={"gain": 2.0})
    for given in (x.to(device), x.to(memory_format=torch.channels_last)):
        got = fast(given, 2.0)
        assert got["y"].device.type == device
        torch.testing.assert_close(got, model(x, 2.0), check_device=False, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(fast(x.repeat(3, 1, 1, 1), 2.0)["y"][6:], got["y"], atol=1e-4, rtol=1e-4)
    with pytest.raises(trtconv.Error, match=r"compiled for \?x8x6x6.*dynamic_shapes="):
        fast(torch.randn(2, 8, 6, 7), 2.0)
    with pytest.raises(trtconv.Error, match=r"has shape 6x8x6x6, .* from 1x8x6x6 to 4x8x6x6, or .*shapes="):
        fast(x.repeat(2, 1, 1, 1), 2.0) if device == "cuda" else fast._ports.check_shapes({"x": (6, 8, 6, 6)})
    with pytest.raises(trtconv.Error, match="cannot be copied or saved"):
        copy.deepcopy(fast)
    with pytest.raises(trtconv.Error, match="'gain' is not as in the example"):
        fast(x)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@torch.no_grad()
def test_a_sparse_model(compile_for, device):
    def cloud(rows, device="cpu"):
        sites = torch.nn.functional.pad(torch.stack(torch.unravel_index(torch.arange(rows) * 7, (8, 8, 8)), 1), (1, 0))
        return SparseTensor(torch.linspace(-1, 1, rows * 4).view(-1, 4).to(device), sites.int().to(device), [8] * 3, 1)

    model, names = trtconv_torch.nn.SparseConv3d(4, 8, 3, stride=2).eval(), ("x_features", "x_indices")
    shapes = dict.fromkeys(names, ((1, 4), (20, 4), (60, 4)))
    fast = compile_for(model, (cloud(20),), dynamic_shapes={name: [0] for name in names}, shapes=shapes)
    torch.testing.assert_close(fast(cloud(33, device)).dense().cpu(), model(cloud(33)).dense(), atol=1e-4, rtol=1e-4)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        self.total = self.total + x
        return self.total * 2


def test_a_model_with_state(compile_for, device):
    compiled = [compile_for(Running(), torch.ones(4)) for _ in range(2)]
    assert [fast.cached for fast in compiled] == [False, True]
    for fast in compiled * 2:
        assert [fast(torch.ones(4, device=device))[0].item() for _ in range(3)] == [4, 6, 8]
        fast.reset()


def test_metadata_in_numpy(compile_for, device):
    class Moves(nn.Module):
        def forward(self, x, meta):
            return x + x.new_tensor(meta["shift"]) * meta["gain"]

    x = torch.ones(2, device=device)
    fast = compile_for(Moves(), (x, {"shift": np.zeros(2), "gain": 1.0}), numpy_inputs=["shift", "gain"])
    assert fast(x, {"shift": np.arange(2.0)[::-1], "gain": 3.0}).tolist() == [4, 1]


def test_what_is_refused(folder):
    class Writes(nn.Module):
        def forward(self, x):
            return x.add_(1) * 2

    with pytest.raises(trtconv.Error, match="has no option 'precison'"):
        trtconv_torch.compile(nn.ReLU(), torch.ones(4), precison="fp16")
    with pytest.raises(trtconv.Error, match="writes to its argument 'x'"):
        trtconv_torch.compile(Writes(), torch.ones(4))
    assert not folder.exists()


@pytest.mark.skipif(cuda.has_gpu(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_builds_and_says_that_it_cannot_run(capfd):
    fast = trtconv_torch.compile(nn.ReLU(), torch.ones(4))
    assert capfd.readouterr().err.endswith("The engine was not checked: there is no GPU to run it on.\n")
    with pytest.raises(trtconv.Error, match="needs a GPU"):
        fast(torch.ones(4))


@pytest.mark.gpu
def test_an_example_that_the_cached_engine_gets_wrong_is_exported_anew(folder):
    model, x = torchvision.ops.DeformConv2d(8, 8, 1).cuda(), torch.randn(1, 8, 4, 4, device="cuda")
    offset = torch.rand_like(x[:, :2])
    compiled = [trtconv_torch.compile(model, (example, offset), "fp16") for example in (x, -x, x * 1e6)]
    assert [fast.cached for fast in compiled] == [False, True, False]
    torch.testing.assert_close(compiled[2](x * 1e6, offset), model(x * 1e6, offset), atol=10, rtol=1e-3)

    # An engine that is found by its graph is checked too. Here the entries are swapped, so that the FP16 one is found.
    shutil.rmtree(folder.with_name("traces"))
    assert trtconv_torch.compile(model, (x, offset), "fp16").cached
    first, second = folder.iterdir()
    for entry, content in ((first, second.read_bytes()), (second, first.read_bytes())):
        entry.write_bytes(content)
    shutil.rmtree(folder.with_name("traces"))
    with pytest.raises(trtconv.Error, match="engine is wrong"):
        trtconv_torch.compile(model, (x * 1e6, offset), "fp16")


@pytest.mark.gpu
def test_results_are_pytorchs_own_also_in_a_graph_and_under_torch_compile():
    x = torch.randn(64, device="cuda")
    fast, graph = trtconv_torch.compile(nn.ReLU(), x), torch.cuda.CUDAGraph()
    kept = [fast(x + index) for index in range(40)]
    assert all(y.equal((x + index).relu()) for index, y in enumerate(kept))
    with torch.cuda.graph(graph):
        y = fast(x * 2) + 1
    x.neg_()
    graph.replay()
    assert y.equal((x * 2).relu() + 1)
    assert torch.compile(lambda x: fast(x * 2) + 1, backend="eager")(x).equal(y)


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_and_adds_little_to_a_call():
    x = torch.ones(4, device="cuda")
    fast, stream = trtconv_torch.compile(nn.ReLU(), x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        late = fast(x * 3)
        assert late.tolist() == [3] * 4

    def microseconds(call):
        times = []
        for _ in range(300):
            start = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - start))
        return statistics.median(times)

    assert microseconds(lambda: fast(x)) - microseconds(lambda: fast._runner(input=x, stream=0)) < 30
