"""`convert --standard` on each operator: ONNX Runtime must give what the operator's reference gives."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import trtconv
from tests.support import examples
from tests.support.graphs import assert_same, onnx_runtime, ours
from trtconv.graph import canonicalize, edit, nodes
from trtconv.onnx_files.model_file import save_model

SAYABLE = (
    "deform_attention", "camera_attention",
    "deform_conv", "deform_sample", "masked_conv", "conv", "conv_transpose", "group_norm", "group_statistics",
    "vol2col", "col2vol", "flex_conv", "flex_pool", "knn",
)  # fmt: skip


def write_node(path, name, **changes):
    """Gives the inputs. Weights are constants."""
    graph, arguments, inputs = ir.Graph([], [], nodes=[], opset_imports={"": 17}, name="g"), {}, {}
    emit, given = edit.Emitter(graph), examples.example(name) | changes
    if name == "masked_conv":
        given = {key: value for key, value in given.items() if key not in ("pixels", "count")}
        given |= examples.example("active_pixels")
    for key, value in given.items():
        if key in ("weight", "scale", "bias") and not isinstance(value, float):
            value = value if value is None else emit.constant(value.numpy())
        elif torch.is_tensor(value):
            inputs[key] = value.numpy()
            value = ir.val(key, ir.tensor(inputs[key]).dtype, list(value.shape))
            graph.inputs.append(value)
        arguments[key] = value
    if name == "masked_conv":
        listing = nodes.emit_node(emit, examples.BY_NAME["active_pixels"], mask=arguments.pop("mask"))
        arguments["pixels"], arguments["count"] = listing.outputs
    node = nodes.emit_node(emit, examples.BY_NAME[name], **arguments)
    node.name = "mine"
    graph.outputs.extend(node.outputs)
    model = ir.Model(graph, ir_version=9)
    canonicalize.finish(model)
    save_model(model, path)
    return inputs


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in SAYABLE),
        ("deform_conv", {"scale": None, "activation": "relu", "mask_sigmoid": 0}),
        ("masked_conv", dict.fromkeys(("mean", "rstd", "gamma", "beta", "scale"))),
        ("group_norm", {"groups": 12}),
        ("camera_attention", {"offset": None, "visible": None}),
        ("bev_pool", {"count": None}),
    ],
)
def test_operator(name, changes, tmp_path):
    source, target = tmp_path / "ours.onnx", tmp_path / "standard.onnx"
    inputs = write_node(source, name, **changes)
    trtconv.convert(source, target, standard=True)
    onnx.checker.check_model(target, full_check=True)
    assert [entry.domain for entry in onnx.load(target).opset_import] == [""]
    got, want = onnx_runtime(target, inputs), ours(source, inputs)
    assert_same(got, want, 0 if want[0].dtype == np.int32 else 1e-5)


@pytest.mark.parametrize("name", sorted(examples.BY_NAME.keys() - set(SAYABLE)))
def test_what_standard_onnx_cannot_say_is_refused(name, tmp_path):
    write_node(tmp_path / "ours.onnx", name)
    with pytest.raises(trtconv.Error, match=r"layer 'mine' .*standard ONNX cannot say"):
        trtconv.convert(tmp_path / "ours.onnx", tmp_path / "standard.onnx", standard=True)
    assert not (tmp_path / "standard.onnx").exists()
