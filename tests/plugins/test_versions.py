"""How an operator grows, and that the library and Python agree on versions, defaults, activations and precisions."""

import ctypes
import dataclasses

import pytest
import torch

from tests.support.examples import BY_NAME, as_plugin, example_call
from tests.support.kernels import DTYPES, arithmetic_of
from tests.support.plugin_host import tensor_array
from trtconv import Error, native
from trtconv.operators import BY_NODE_TYPE
from trtconv.operators.activations import ACTIVATIONS
from trtconv.operators.deformable import DEFORM_CONV_PACK
from trtconv.operators.groups import GROUP
from trtconv.operators.spec import Port, Role
from trtconv.operators.volumetric import FUSED_CONV, FUSED_NORM
from trtconv.precisions import PRECISIONS
from trtconv_torch import kernels, library
from trtconv_torch.calls import Call

every_operator = pytest.mark.parametrize("name", BY_NAME)


def without_defaults(operator, attributes):
    """The library has no default for a list, whose length follows from the shapes."""
    return {
        name: value
        for name, value in attributes.items()
        if isinstance(value, tuple) or value != operator.defaults.get(name)
    }


@every_operator
def test_the_library_reads_each_version_and_refuses_the_next_by_name(name):
    operator, attributes = BY_NAME[name], as_plugin(example_call(name))["attributes"]
    for version in range(1, operator.version + 1):
        native.Layer(operator.node_type, attributes | {"version": version})
    with pytest.raises(Error, match=f"version {operator.version + 1}.*{operator.node_type}.*Upgrade"):
        native.Layer(operator.node_type, attributes | {"version": operator.version + 1})


@pytest.mark.parametrize("name", [name for name, operator in BY_NAME.items() if "activation" in operator.defaults])
def test_the_library_has_each_activation(name):
    call = example_call(name)
    for activation in ("none", *ACTIVATIONS):
        plugin = as_plugin(Call(call.operator, call.inputs, call.resolved.attributes | {"activation": activation}))
        assert plugin["attributes"]["version"] == call.operator.version
        native.Layer(plugin["type"], plugin["attributes"])
    with pytest.raises(Error, match="'activation' has the unknown value 'mish'"):
        native.Layer(plugin["type"], plugin["attributes"] | {"activation": "mish"})


@pytest.mark.parametrize("arithmetic", PRECISIONS)
def test_the_library_has_each_precision(arithmetic):
    with arithmetic_of(arithmetic):
        plugin = as_plugin(example_call("conv", DTYPES[arithmetic]))
    assert plugin["attributes"]["arithmetic"] == arithmetic
    assert plugin["tensors"][0][0] == PRECISIONS[arithmetic].onnx_type
    with pytest.raises(Error, match="'arithmetic' has the unknown value 'fp8'"):
        native.Layer(plugin["type"], plugin["attributes"] | {"arithmetic": "fp8"})


@every_operator
def test_the_library_has_a_default_where_python_has_one(name):
    operator, plugin = BY_NAME[name], as_plugin(example_call(name))
    layer = native.Layer(plugin["type"], without_defaults(operator, plugin["attributes"]))
    tensors = tensor_array(plugin["tensors"])
    assert layer.workspace_bytes(tensors) == native.Layer(plugin["type"], plugin["attributes"]).workspace_bytes(tensors)


@pytest.mark.gpu
@every_operator
def test_the_librarys_defaults_give_the_same_bits(name):
    call = example_call(name, device="cuda")
    whole, short = kernels.Launch(call), kernels.Launch(call)
    short.layer = native.Layer(call.operator.node_type, without_defaults(call.operator, short.attributes))
    torch.testing.assert_close(short(), whole(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("version", "arithmetic", "attribute", "value", "refusal"),
    [
        (1, b"fp32", None, 0, None),
        (2, b"fp32", b"scratch_bytes", 1024, None),
        (1, b"fp32", b"scratch_bytes", 257, b"more than the 256 bytes of workspace"),
        (3, b"fp32", None, 0, b"reads Grown up to version 2"),
        (1, b"fp16", None, 0, b"Grown has no kernel for FP16"),
        (1, b"fp32", b"scratch_byts", 8, b"Grown has no attribute 'scratch_byts'"),
    ],
)
def test_an_operator_of_34_tensors_and_two_versions(version, arithmetic, attribute, value, refusal):
    launch = ctypes.CDLL(str(native.library_path("grown_operator"))).launch_grown
    launch.restype = ctypes.c_char_p
    outcome = launch(version, arithmetic, attribute, value)
    assert outcome is None if refusal is None else refusal in outcome


def test_a_new_input_and_attribute_shift_no_argument():
    old = BY_NAME["conv"]
    new = dataclasses.replace(
        old,
        inputs=(*old.inputs, Port("gate", Role.FEATURES, optional=True, after="alpha")),
        defaults={**old.defaults, "wrap": 0},
    )
    assert library._schema(new) == library._schema(old).replace(") ->", ", Tensor? gate=None, int wrap=0) ->")


@pytest.mark.parametrize("operator", BY_NODE_TYPE.values(), ids=lambda operator: operator.name)
def test_a_port_names_a_count_that_exists(operator):
    ports = (*operator.inputs, *operator.outputs)
    for rows in filter(None, (port.rows for port in ports)):
        holders = BY_NAME["sparse_map"].inputs if rows.of_map else ports
        assert [port.role for port in holders if port.name == rows.port] == [Role.INDICES]


@pytest.mark.parametrize(
    "operator", [GROUP, DEFORM_CONV_PACK, FUSED_CONV, FUSED_NORM], ids=lambda operator: operator.name
)
def test_the_library_has_the_version_of_groups_and_packs(operator):
    with pytest.raises(Error, match=f"{operator.node_type} up to version {operator.version}"):
        native.Layer(operator.node_type, {"version": operator.version + 1})
