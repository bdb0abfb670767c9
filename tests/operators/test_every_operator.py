"""What holds for all operators."""

import math

import pytest
import torch

from tests.support.examples import BY_NAME, as_list, example, example_call
from tests.support.kernels import ARITHMETICS, DTYPES, TOLERANCES, WAYS, arithmetic_of, assert_close, launched_as
from trtconv_torch import kernels
from trtconv_torch.library import torch_op

every_operator = pytest.mark.parametrize("name", BY_NAME)
differentiable = pytest.mark.parametrize(
    "name", [name for name, operator in BY_NAME.items() if operator.differentiable]
)


def run(name, arguments):
    return as_list(torch_op(BY_NAME[name])(**arguments))


def with_gradients(arguments):
    wanted = [
        value.requires_grad_() for value in arguments.values() if torch.is_tensor(value) and value.is_floating_point()
    ]
    return arguments, wanted


@every_operator
def test_opcheck(name, device, pytestconfig):
    arguments, checks = example(name, device=device), ["test_schema", "test_autograd_registration", "test_faketensor"]
    if device == "cuda" or pytestconfig.getoption("--slow") or name in ("conv", "sparse_conv", "direct_max_pool"):
        checks.append("test_aot_dispatch_dynamic")  # It takes up to 30 s to trace a reference's gradient.
    if BY_NAME[name].differentiable:
        with_gradients(arguments)
    assert set(torch.library.opcheck(torch_op(BY_NAME[name]), (), arguments, test_utils=checks).values()) == {"SUCCESS"}


@every_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_python_and_the_library_agree_on_the_outputs(name, dtype):
    launch = kernels.Launch(example_call(name, dtype))
    described = lambda: [(tensor.type, list(tensor.shape[: tensor.rank])) for tensor in launch.tensors]
    planned = described()
    for tensor in launch.tensors[len(launch.inputs) :]:
        tensor.type = tensor.rank = 0
    launch.layer.describe_outputs(launch.tensors)
    assert described() == planned


@differentiable
def test_gradcheck(name):
    arguments = example(name, torch.float64)
    varied = {
        key: value.double().requires_grad_()
        for key, value in arguments.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }
    function = lambda *values: run(name, arguments | dict(zip(varied, values, strict=True)))[0]
    assert torch.autograd.gradcheck(function, tuple(varied.values()), fast_mode=True)


@pytest.mark.gpu
@differentiable
def test_gradients_on_the_gpu_match_the_references(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    gradients = []
    for dtype, device in ((torch.float64, "cpu"), (torch.float32, "cuda")):
        arguments, wanted = with_gradients(example(name, dtype, device))
        gradients.append(
            torch.autograd.grad(
                sum(out.square().sum() for out in run(name, arguments) if out.is_floating_point()), wanted
            )
        )
    for want, got in zip(*gradients, strict=True):
        assert_close(got, want, 1e-4)


@pytest.mark.gpu
@every_operator
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_kernel_matches_the_reference(name, arithmetic):
    wanted = example_call(name, DTYPES[arithmetic]).reference()
    for way, settings in WAYS.items():
        with arithmetic_of(arithmetic), launched_as(**settings):
            for got, want in zip(run(name, example(name, DTYPES[arithmetic], "cuda")), wanted, strict=True):
                assert_close(got, want, TOLERANCES[arithmetic] if got.is_floating_point() else 0, way)


def wild(tensor):
    """A third of its values are beyond any range."""
    values = (
        [math.nan, math.inf, -math.inf, 1e30, -3e9, 2.0**31]
        if tensor.is_floating_point()
        else [-(2**31), 2**31 - 1, 2**30, -2]
    )
    drawn = torch.tensor(values)[torch.randint(len(values), tensor.shape)].to(tensor)
    return torch.where(torch.rand(tensor.shape).to(tensor.device) < max(1 / 3, 1 / tensor.numel()), drawn, tensor)


@pytest.mark.gpu
@every_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_wild_values_in_any_input_stay_in_bounds(name, dtype):
    """Each launch checks the bands around what it writes. Under `make sanitize`, its reads are checked too."""
    arguments = example(name, dtype, "cuda")
    before = run(name, arguments)
    for key, value in arguments.items():
        for way in ("linear", "portable", "narrow and split") if torch.is_tensor(value) else ():
            with launched_as(**{**WAYS[way], "channels_last": False}):
                run(name, {**arguments, key: wild(value)})
    assert all(map(torch.equal, run(name, arguments), before))


@pytest.mark.gpu
@every_operator
def test_another_stream_and_a_graph_give_the_same_bits(name):
    arguments = example(name, torch.float16, "cuda")
    first = run(name, arguments)
    torch.cuda.synchronize()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    launch = kernels.Launch(example_call(name, torch.float16, "cuda"))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        second = run(name, arguments)
        graph.capture_begin()
        launch()
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    for outputs in (second, launch.outputs):
        assert all(map(torch.equal, outputs, first))


@differentiable
def test_compiles_with_gradients(name, device):
    arguments, wanted = with_gradients(example(name, device=device))
    loss = lambda arguments: sum(out.square().sum() for out in run(name, arguments) if out.is_floating_point())
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for got, want in zip(*(torch.autograd.grad(f(arguments), wanted) for f in (compiled, loss)), strict=True):
        assert_close(got, want, 1e-5)


@pytest.mark.parametrize("name", [name for name, operator in BY_NAME.items() if operator.has_port("weight")])
def test_autocast_lowers_features_and_keeps_gradients(name, device):
    arguments, wanted = with_gradients(example(name, device=device))
    with torch.autocast(device, torch.float16):
        (output,) = run(name, arguments)
    assert output.dtype == torch.float16
    assert_close(output, run(name, arguments)[0], 2e-3)
    assert all(gradient.dtype == torch.float32 for gradient in torch.autograd.grad(output.sum(), wanted))


@pytest.mark.parametrize("name", BY_NAME)
def test_a_plan_arranges_later_inputs_as_a_launch_does(name):
    plan, call = kernels.Plan(kernels.Launch(example_call(name, torch.float16))), example_call(name, torch.float16)
    for (index, arrange), want in zip(plan._inputs, kernels.Launch(call).inputs, strict=True):
        got = arrange(call.inputs[index])
        assert got.is_contiguous() == want.is_contiguous() and torch.equal(got.flatten(), want.flatten())
