import dataclasses
import re

import numpy as np
import onnx
import pytest

import trtconv
from tests.support import foreign, graphs
from tests.support.foreign import CASES
from tests.support.graphs import assert_same, ours

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def check_conversion(path, inputs, want):
    once, twice = path.with_name("once.onnx"), path.with_name("twice.onnx")
    trtconv.convert(path, once)
    trtconv.convert(once, twice)
    onnx.checker.check_model(once, full_check=True)
    assert once.read_bytes() == twice.read_bytes()
    assert {entry.domain for entry in onnx.load(once).opset_import} <= {"", "trtconv"}
    assert "DeformConv" not in graphs.op_types(once)
    assert_same(ours(once, inputs), [want])


@every_case
def test_node(case, tmp_path):
    check_conversion(case.write(tmp_path / "m.onnx"), case.inputs, case.want)


@every_case
def test_node_in_a_branch(case, tmp_path):
    body = f"""y = If(flag) <
        then_branch = yes () => ({case.result} a) {{ a = {case.node} }},
        else_branch = no () => ({case.result} c) {{ inner = {case.node} c = Neg(inner) }}>"""
    path = case.write(tmp_path / "m.onnx", body, {"flag": np.array(True)})
    check_conversion(path, case.inputs | {"flag": True}, case.want)
    assert_same(ours(path, case.inputs | {"flag": False}), [-case.want])


@every_case
def test_node_in_a_function_that_is_called_twice(case, tmp_path):
    names = ", ".join(case.inputs | case.weights)
    domains = "".join(f', "{domain}" : 1' for domain in graphs.DOMAINS if f"{domain}." in case.node)
    function = f'<domain: "other", opset_import: ["" : {case.opset}{domains}]> F ({names}) => (r) {{ r = {case.node} }}'
    body = f"one = other.F({names}) two = other.F({names}) y = Add(one, two)"
    check_conversion(case.write(tmp_path / "m.onnx", body, functions=function), case.inputs, 2 * case.want)


def test_node_in_a_loop(tmp_path):
    case = CASES["mmcv-v2"]
    body = f"""turns = Constant<value = int64 {{3}}>() start = {case.node}
        y = Loop(turns, , start) <body = turn (int64 i, bool go, {case.result} sum) => (bool on, {case.result} more) {{
            on = Identity(go) term = {case.node} more = Add(sum, term) }}>"""
    check_conversion(case.write(tmp_path / "m.onnx", body), case.inputs, 4 * case.want)


@pytest.mark.parametrize("case", foreign.onnx_node_tests(), ids=lambda case: case.name)
def test_onnx_node_test(case, tmp_path):
    inputs, outputs = foreign.write_node_test(case, tmp_path / "m.onnx")
    assert graphs.op_types(tmp_path / "m.onnx") == ["TrtconvDeformConv"]
    np.testing.assert_allclose(ours(tmp_path / "m.onnx", inputs)[0], outputs[0], rtol=case.rtol, atol=case.atol)


def test_the_onnx_package_has_its_node_tests():
    assert len(foreign.onnx_node_tests()) >= 4


def refusal(case, tmp_path, **changes):
    with pytest.raises(trtconv.Error, match="layer 'theirs'") as caught:
        trtconv.convert(dataclasses.replace(case, **changes).write(tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "attribute"),
    [
        *(("mmcv-v1", attribute) for attribute in ("stride", "padding", "dilation", "groups", "deform_groups")),
        ("mmdeploy-v2", "stride"),
        ("nvidia", "padding"),
        ("dcnv3", "pad_w"),
        ("dcnv3", "offset_scale"),
        ("dcnv4", "kh"),
        ("dcnv4", "group"),
    ],
)
def test_missing_attribute(name, attribute, tmp_path):
    node = re.sub(rf"\b{attribute}=(\[.*?\]|[\d.]+), ", "", CASES[name].node)
    assert f"'{attribute}' is missing" in refusal(CASES[name], tmp_path, node=node)


@every_case
def test_offsets_of_the_wrong_shape(case, tmp_path):
    offset = np.repeat(case.inputs["offset"], 2, axis=2)
    message = refusal(case, tmp_path, inputs=case.inputs | {"offset": offset})
    assert str(list(offset.shape)) in message
    assert str(list(case.inputs["offset"].shape)) in message


@every_case
def test_too_few_inputs(case, tmp_path):
    assert "input" in refusal(case, tmp_path, node=re.sub(r"\(x,.*", "(x)", case.node))


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("nvidia", "stride=[2,2]", "stride=[2,1]", "(W, H)"),
        ("nvidia", "padding=[1,1]", "padding=[1,2]", "(W, H)"),
        ("nvidia", "dilation=[1,1]", "dilation=[2,1]", "(W, H)"),
        ("standard", "kernel_shape=[3,2]", "kernel_shape=[3,3]", "weight has shape [6, 4, 3, 2]"),
        ("mmcv-v2", "stride=[2,1]", "stride=[0,1]", "at least 1"),
        ("mmcv-v2", "stride=[2,1]", 'stride="two"', "list of numbers"),
        ("mmcv-v2", "deform_groups=4", "deform_groups=3", "do not divide"),
        ("mmcv-v2", "offset, mask,", "offset, ,", "'mask' is missing"),
        ("dcnv3", "group_channels=8", "group_channels=4", "group_channels"),
    ],
)
def test_wrong_node(name, old, new, words, tmp_path):
    assert words in refusal(CASES[name], tmp_path, node=CASES[name].node.replace(old, new))


def test_attention_levels_that_do_not_cover_the_values(tmp_path):
    case = CASES["attention"]
    assert "26" in refusal(case, tmp_path, weights=case.weights | {"sizes": np.array([[4, 5], [3, 3]])})


def test_attention_with_levels_as_inputs(tmp_path):
    case = CASES["attention"]
    case = dataclasses.replace(case, inputs=case.inputs | case.weights, weights={})
    check_conversion(case.write(tmp_path / "m.onnx"), case.inputs, case.want)


@every_case
def test_standard_form_runs_in_onnx_runtime(case, tmp_path):
    trtconv.convert(case.write(tmp_path / "m.onnx"), tmp_path / "ours.onnx")
    trtconv.convert(tmp_path / "ours.onnx", tmp_path / "standard.onnx", standard=True)
    onnx.checker.check_model(tmp_path / "standard.onnx", full_check=True)
    assert_same(graphs.onnx_runtime(tmp_path / "standard.onnx", case.inputs), [case.want])


@pytest.mark.parametrize("opset", [7, 9, 13, 18, 22])
@pytest.mark.parametrize("ir_version", [3, 8])
def test_old_file_whose_weights_are_inputs_too(opset, ir_version, tmp_path):
    case = dataclasses.replace(CASES["mmcv-v2"], opset=opset)
    path = case.write(tmp_path / "m.onnx", f"sum = {case.node} y = Relu(sum)", case.weights)
    model = onnx.load(path)
    model.ir_version = ir_version
    onnx.save(model, path)
    check_conversion(path, case.inputs, np.maximum(case.want, 0))
