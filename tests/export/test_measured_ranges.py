"""Export notes the layers whose tensors come near FP16's limits on its example."""

import onnx
import onnx_graphsurgeon
import pytest
import torch
from torch import nn

import trtconv
import trtconv_torch
from trtconv.converter import load_converted
from trtconv.graph.int8 import pairs
from trtconv.graph.precision.rules import explain, nodes_in_fp32

MEASURED = "it came near FP16's limits on the example"


class Volumes(nn.Module):
    """No weight shows that `grow` overflows, or that `faint` reads what FP16 rounds to zero."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        for name in ("grow", "shrink", "head", "faint", "side"):
            setattr(self, name, nn.Conv3d(8, 8, 3, padding=1, bias=False))
        self.grow.weight.data *= 100
        self.shrink.weight.data /= 100

    def forward(self, x, spectrum):
        y = self.head(self.shrink(nn.functional.gelu(self.grow(x))))
        return y + 1e-10 * self.side(x), self.faint(spectrum)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, path = Volumes(), tmp_path_factory.mktemp("measured") / "m.onnx"
    inputs = {"x": 1000 * torch.randn(1, 8, 6, 6, 6), "spectrum": 1e-8 * torch.randn(1, 8, 6, 6, 6)}
    trtconv_torch.export(model, inputs, path, conv3d="native")
    return path, {name: x.numpy() for name, x in inputs.items()}


def modules(layers):
    return {node.name.partition("/")[0] for node in layers if "Conv" in node.op_type}


def test_the_marked_layers_make_fp16_right(exported):
    path, inputs = exported
    reasons = explain(load_converted(path))
    assert modules(node for node in reasons if reasons[node] == MEASURED) == {"grow", "shrink", "faint"}
    assert trtconv.compare(path, inputs, simulate=True, layers=False).verdict.error < 2e-3
    assert not modules(nodes_in_fp32(load_converted(path), "bf16", ()))


@pytest.mark.parametrize("steps", [[], [{"conv3d": "plugin"}, {"conv3d": "native"}], [{"standard": True}]])
@pytest.mark.parametrize("options", [{"conv3d": "plugin"}, {"conv3d": "native", "tensorrt8": True}])
def test_the_marks_survive_our_passes_and_graphsurgeon(exported, steps, options, tmp_path):
    path, _ = exported
    for index, step in enumerate(steps):
        trtconv.convert(path, path := tmp_path / f"{index}.onnx", **step)
    stripped = onnx_graphsurgeon.export_onnx(onnx_graphsurgeon.import_onnx(onnx.load(path)).cleanup())
    onnx.save(stripped, tmp_path / "stripped.onnx")
    trtconv.convert(tmp_path / "stripped.onnx", tmp_path / "fp16.onnx", precision="fp16", **options)
    graph = onnx.load(tmp_path / "fp16.onnx").graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    halves = [node for node in graph.node if any(each.s == b"fp16" for each in node.attribute)]  # They may write FP32.
    wide = [node for node in graph.node if types[node.output[0]] == onnx.TensorProto.FLOAT and node not in halves]
    assert modules(wide) == {"grow", "shrink", "faint"}
    assert all(node in wide for node in graph.node if node.name.startswith("Gelu"))


def test_quantize_leaves_them_in_floats(exported, tmp_path):
    path, inputs = exported
    trtconv.quantize(path, inputs, tmp_path / "int8.onnx", cpu=True, progress=False)
    assert modules(filter(pairs.dequantizers, load_converted(tmp_path / "int8.onnx").graph)) == {"head", "side"}
