import math
import random

import pytest
import torch
from torch.nn import functional

import trtconv
from tests.support.kernels import DTYPES, assert_close, check, every_arithmetic, exactly
from trtconv.operators.packing import NumpyOps
from trtconv.operators.volumetric import CONV_TRANSPOSE
from trtconv_torch import ops


def make(dtype, channels, columns, size, kernel, batch=2, transposed=False, groups=1, **window):
    shape = (channels, columns // groups) if transposed else (columns, channels // groups)
    weight = torch.randn(*shape, *kernel) / math.sqrt(channels // groups * math.prod(kernel))
    return {
        "input": torch.randn(batch, channels, *size).to(dtype),
        "weight": weight.to(dtype),
        "bias": (torch.randn(columns) / 4).to(dtype),
        "groups": groups,
        **window,
    }


def random_case(seed, dtype, transposed):
    pick = random.Random(seed)
    axes = lambda *choices: tuple(pick.choice(choices) for _ in range(3))
    groups = pick.choice([1, 1, 2, 3, 12])
    channels, columns = (groups * (1 if groups == 12 else pick.choice([1, 2, 4, 11, 16, 40, 64])) for _ in range(2))
    window = {"stride": axes(1, 1, 2, 3), "padding": axes(0, 1, 2), "dilation": axes(1, 1, 2)}
    if transposed:
        window["output_padding"] = tuple(
            pick.randrange(max(pair)) for pair in zip(window["stride"], window["dilation"], strict=True)
        )
    return make(
        dtype, channels, columns, axes(7, 8, 11), axes(1, 2, 3, 4), pick.choice([1, 3]), transposed, groups, **window
    )


# One for each kernel.
LAYERS = {
    "depthwise 3": dict(channels=27, columns=27, groups=27, size=(5, 13, 19), kernel=(3, 3, 3), padding=1),
    "depthwise 3, strided": dict(
        channels=56, columns=56, groups=56, size=(6, 13, 19), kernel=(3, 3, 3), padding=1, stride=2
    ),
    "depthwise 5": dict(channels=32, columns=32, groups=32, size=(6, 9, 18), kernel=(5, 5, 5), padding=2),
    "depthwise 5, strided": dict(channels=8, columns=8, groups=8, size=(6, 19, 18), kernel=(1, 5, 5), stride=(1, 2, 2)),
    "depthwise 7": dict(channels=12, columns=12, groups=12, size=(4, 9, 12), kernel=(3, 7, 7), padding=(1, 3, 3)),
    "one input": dict(channels=1, columns=32, size=(9, 13, 19), kernel=(3, 3, 3), padding=1),
    "three inputs": dict(
        channels=3, columns=45, size=(5, 20, 22), kernel=(3, 7, 7), stride=(1, 2, 2), padding=(1, 3, 3)
    ),
    "one output": dict(channels=32, columns=1, size=(5, 13, 19), kernel=(3, 3, 3), padding=1),
    "three outputs": dict(channels=44, columns=3, size=(5, 9, 10), kernel=(3, 5, 5), padding=(0, 2, 1)),
    "few outputs": dict(channels=96, columns=3, size=(3, 17, 35), kernel=(3, 3, 3), padding=1),
    "few outputs, dilated": dict(
        channels=21,
        columns=7,
        size=(5, 19, 33),
        kernel=(2, 3, 3),
        stride=(2, 1, 1),
        padding=(1, 0, 3),
        dilation=(2, 2, 3),
    ),
    "stem": dict(channels=3, columns=64, size=(12, 70, 85), kernel=(7, 7, 7), stride=2, padding=3),
    "wide stem": dict(channels=4, columns=90, size=(5, 90, 90), kernel=(3, 5, 4), stride=(1, 2, 2), padding=(1, 2, 1)),
    "patches of 32": dict(channels=32, columns=32, size=(22, 39, 47), kernel=(3, 3, 3), padding=1),
    "patches of 64": dict(
        channels=27, columns=52, size=(30, 41, 42), kernel=(2, 3, 3), padding=(1, 0, 1), dilation=(1, 1, 2)
    ),
    "strided patches": dict(channels=24, columns=64, size=(45, 78, 93), kernel=(3, 3, 3), padding=1, stride=2),
    "patches with some strides": dict(
        channels=16,
        columns=20,
        size=(23, 41, 95),
        kernel=(2, 2, 4),
        stride=(1, 1, 2),
        padding=(0, 1, 2),
        dilation=(2, 1, 1),
    ),
    "bands of 3": dict(channels=61, columns=61, groups=61, size=(30, 62, 63), kernel=(3, 3, 3), padding=1),
    "bands of 5": dict(channels=21, columns=21, groups=21, size=(23, 49, 47), kernel=(5, 5, 5), padding=(2, 0, 3)),
    "bands of 7": dict(channels=13, columns=13, groups=13, size=(19, 31, 45), kernel=(7, 7, 7), padding=3),
    "wide": dict(channels=128, columns=256, size=(6, 30, 50), kernel=(3, 3, 3), padding=1),
}


@every_arithmetic
@pytest.mark.parametrize("case", [*range(16), *LAYERS])
def test_conv3d_matches_pytorch(case, arithmetic):
    if arithmetic == "reference" and str(case).startswith(("bands", "strided patches")):
        pytest.skip("only a kernel needs so large a volume")
    arguments = (
        random_case(case, DTYPES[arithmetic], False)
        if isinstance(case, int)
        else make(DTYPES[arithmetic], **LAYERS[case])
    )
    check(ops.conv3d, arguments, exactly(functional.conv3d, arguments), arithmetic)


@every_arithmetic
@pytest.mark.parametrize("seed", range(16))
def test_conv_transpose3d_matches_pytorch(seed, arithmetic):
    arguments = random_case(seed, DTYPES[arithmetic], True)
    check(ops.conv_transpose3d, arguments, exactly(functional.conv_transpose3d, arguments), arithmetic)


@every_arithmetic
@pytest.mark.parametrize(
    ("channels", "columns", "size", "stride", "dilation"),
    [(64, 9, (7, 5), 1, 1), (192, 27, (61, 83), 2, 1), (128, 32, (50, 77), 1, 2), (64, 18, (120, 131), 1, 1)],
)
def test_few_outputs_in_2d_at_each_size_of_tile(channels, columns, size, stride, dilation, arithmetic):
    a = make(DTYPES[arithmetic], channels, columns, size, (3, 3))
    ours = lambda input, weight, bias, groups: torch.ops.trtconv.conv(
        input, weight, bias=bias, strides=[stride] * 2, pads=[1, 2] * 2, dilations=[dilation] * 2
    )
    check(
        ours, a, exactly(functional.conv2d, a | {"stride": stride, "padding": (1, 2), "dilation": dilation}), arithmetic
    )


@every_arithmetic
@pytest.mark.parametrize("groups", [1, 24])
def test_transposed_in_2d(groups, arithmetic):
    a = make(DTYPES[arithmetic], 24, 24, (9, 12), (4, 4), transposed=True, groups=groups)
    ours = lambda input, weight, bias, groups: torch.ops.trtconv.conv_transpose(
        input, weight, bias=bias, group=groups, strides=[2, 2], pads=[1] * 4
    )
    check(ours, a, exactly(functional.conv_transpose2d, a | {"stride": 2, "padding": 1}), arithmetic)


@every_arithmetic
@pytest.mark.parametrize("layer", ["depthwise 3", "one input", "one output", "patches of 32"])
def test_causal_padding_and_the_epilogue_in_every_kernel(layer, arithmetic):
    a = make(DTYPES[arithmetic], **LAYERS[layer])
    columns = len(a["bias"])
    a = {
        "input": a["input"],
        "weight": a["weight"],
        "bias": a["bias"],
        "scale": torch.randn(columns),
        "residual": torch.randn(2, columns, *a["input"].shape[2:]).to(DTYPES[arithmetic]),
    }
    groups = LAYERS[layer].get("groups", 1)

    def theirs(input, weight, bias, scale, residual):
        sums = functional.conv3d(functional.pad(input, (1, 1, 1, 1, 2, 0)), weight, groups=groups)
        return functional.gelu(sums * scale[:, None, None, None] + bias[:, None, None, None] + residual)

    check(
        lambda **a: torch.ops.trtconv.conv(**a, group=groups, pads=[2, 1, 1, 0, 1, 1], activation="gelu"),
        a,
        exactly(theirs, a),
        arithmetic,
    )


def test_phase_weights_make_a_plain_convolution():
    x, weight = torch.randn(1, 8, 5, 6).double(), torch.randn(8, 3, 3, 4).double()
    packing = CONV_TRANSPOSE.resolve([x.shape, weight.shape], {"strides": [2, 3]}).packing
    packed = torch.from_numpy(packing.apply(weight.numpy(), NumpyOps()))
    phases = functional.conv2d(x, packed.movedim(-1, 1), padding=1).reshape(1, 2, 3, 8, 6, 7)
    assert_close(
        phases.permute(0, 3, 4, 1, 5, 2).reshape(1, 8, 12, 21)[:, :3, :11, :19],
        functional.conv_transpose2d(x, weight, stride=(2, 3)),
        1e-12,
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_and_no_batch_axis():
    x, weight = torch.randn(3, 5, 6, 7).double(), torch.randn(4, 3, 2, 3, 4).double()
    assert_close(ops.conv3d(x, weight, padding="same"), functional.conv3d(x, weight, padding="same"), 1e-12)
    with pytest.raises(trtconv.Error, match="'same' with a stride of 1"):
        ops.conv3d(x, weight, stride=2, padding="same")


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize(("channels", "groups"), [(32, 1), (32, 32), (128, 1)])
def test_more_than_2_to_the_31_elements(channels, groups):
    a = make(torch.float16, channels, channels, (16, 64, 64), (3, 3, 3), 1, groups=groups, padding=1)
    batch = (
        a["input"]
        .cuda()
        .expand(2**31 // a["input"].numel() + 1, -1, -1, -1, -1)
        .contiguous(memory_format=torch.channels_last_3d)
    )
    output = ops.conv3d(batch, a["weight"].cuda(), a["bias"].cuda(), padding=1, groups=groups)
    assert output.numel() > 2**31
    assert_close(output[-1:], exactly(functional.conv3d, a), 1e-3)


@every_arithmetic
@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 12, 3, 4, 5), 12), ((1, 32, 40, 41, 42), 32), ((3, 300, 7, 9), 3), ((2, 6, 1001), 1)]
)
def test_group_norm_matches_pytorch_far_from_zero(shape, groups, arithmetic):
    a = {"input": 30 + torch.randn(shape), "weight": torch.randn(shape[1]), "bias": torch.randn(shape[1])}
    a = {name: tensor.to(DTYPES[arithmetic]) for name, tensor in a.items()} | {"num_groups": groups}
    check(ops.group_norm, a, exactly(functional.group_norm, a), arithmetic)


WINDOW = {"kernel_size": (2, 3, 3), "stride": (1, 2, 1), "padding": (1, 0, 2), "dilation": (2, 1, 2)}


@every_arithmetic
def test_vol2col_times_the_weights_is_a_convolution(arithmetic):
    x = torch.randn(2, 11, 5, 7, 6).to(DTYPES[arithmetic])
    identity = torch.eye(11 * 18).reshape(-1, 11, 2, 3, 3).double()
    check(
        ops.vol2col,
        {"input": x, **WINDOW},
        functional.conv3d(x.double(), identity, None, *list(WINDOW.values())[1:]).flatten(2),
        arithmetic,
    )


@every_arithmetic
def test_col2vol_is_the_adjoint_of_vol2col(arithmetic):
    x = torch.zeros(2, 11, 5, 7, 6, dtype=torch.float64, requires_grad=True)
    columns = torch.randn(ops.vol2col(x, **WINDOW).shape).to(DTYPES[arithmetic])
    (want,) = torch.autograd.grad(ops.vol2col(x, **WINDOW), x, columns.double())
    check(ops.col2vol, {"columns": columns, "output_size": (5, 7, 6), **WINDOW}, want, arithmetic)
    assert torch.equal(ops.col2vol(columns[0], (5, 7, 6), **WINDOW), ops.col2vol(columns, (5, 7, 6), **WINDOW)[0])
