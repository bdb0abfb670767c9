"""Exports the stand-ins with trtconv_legacy in whichever Python runs this, which needs no trtconv."""

import sys
import warnings
from pathlib import Path

import libraries
import numpy as np
import torch
from torch import nn

import trtconv_legacy

TRUSTED = [libraries.multi_scale_deformable_attn_pytorch]


def export(folder, name, model, inputs, **options):
    trtconv_legacy.export(model, tuple(inputs.values()), folder / f"{name}.onnx", input_names=list(inputs), **options)


def save_result(folder, name, output, **inputs):
    np.savez(folder / f"{name}.result.npz", output=output.numpy(), **{key: x.numpy() for key, x in inputs.items()})


class MaskedConv2dFunction(torch.autograd.Function):
    """A fork that fills with ones."""

    @staticmethod
    def forward(ctx, features, mask, weight, bias, padding=0, stride=1):
        return nn.functional.conv2d(features, weight, bias, stride, padding).masked_fill(mask[:, None] <= 0, 1)


def refusal(*arguments, **options):
    try:
        export(*arguments, **options)
    except RuntimeError as error:
        return str(error)
    return ""


def branches(folder):
    inputs = {"x": torch.rand(1, 2, 4, 6)}
    model = libraries.Caller(lambda _, x: x * 2 if x.sum() > 0 else x, {})
    assert "legacy_process.py, line" in refusal(folder, "value", model, inputs)
    assert not refusal(folder, "value", model, inputs, follow_example=True)
    model = libraries.Caller(lambda _, x: (x * 2 if x.shape[3] % 2 == 0 else x) * int(x.shape[1]), {})
    export(folder, "even", model, inputs, dynamic_axes={"x": {0: "batch", 3: "width"}})


@torch.no_grad()
def main(folder):
    for name, (case, call) in libraries.CALLS.items():
        inputs = {key: torch.tensor(array) for key, array in np.load(folder / f"{case}.inputs.npz").items()}
        model = libraries.Caller(call, np.load(folder / f"{case}.weights.npz"))
        export(folder, name, model, inputs, trusted=TRUSTED)
        with trtconv_legacy.recognising(model, TRUSTED):
            save_result(folder, name, model(*inputs.values()))

    first, second = libraries.DCN(4, 8), libraries.DCN(8, 8)
    middle, last = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), nn.Sequential(nn.GroupNorm(2, 8), nn.Flatten())
    middle[0].running_mean.normal_()
    model = nn.Sequential(first, middle, second, last).train()
    second.eval()
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    export(folder, "network", nn.DataParallel(model).cpu(), {"x": torch.randn(1, 4, 6, 6)}, dynamic_axes=axes)
    assert middle[0].training and not second.training
    x = torch.randn(3, 4, 5, 7)
    save_result(folder, "network", last(second.by_torchvision(middle.eval()(first.by_torchvision(x)))), x=x)

    inputs = {"x": torch.randn(1, 4, 5, 7), "mask": torch.randn(1, 5, 7)}
    weights = {"w": torch.randn(6, 4, 3, 3).numpy(), "b": torch.randn(6).numpy()}
    model = libraries.Caller(lambda m, *maps: libraries.MaskedConv2dFunction.apply(*maps, m.w, m.b, (1, 1)), weights)
    export(folder, "masked", model, inputs)
    dense = nn.functional.conv2d(inputs["x"], model.w, model.b, padding=1)
    save_result(folder, "masked", dense.masked_fill(inputs["mask"] <= 0, 0), **inputs)
    model.call = lambda m, *maps: MaskedConv2dFunction.apply(*maps, m.w, m.b, (1, 1))
    assert "but other code" in refusal(folder, "fork", model, inputs)
    assert "something else" in refusal(folder, "fork", model, inputs, trusted=[MaskedConv2dFunction])
    branches(folder)
    assert "trtconv" not in sys.modules


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    main(Path(sys.argv[1]))
