"""One small call of every operator, for the tests that all of them must pass."""

import torch

from trtconv.operators import OPERATORS
from trtconv_torch.calls import Call

BY_NAME = {operator.name: operator for operator in OPERATORS}
WINDOW = {"strides": [2, 1], "pads": [1, 2, 1, 2], "dilations": [1, 2]}


def _arguments(randn):
    fused = lambda *shape: {
        "scale": randn(shape[1]).float(),
        "bias": randn(shape[1]).float(),
        "residual": randn(*shape),
        "activation": "leaky_relu",
        "alpha": 0.1,
    }  # noqa: E731
    return {
        "deform_conv": {
            "input": randn(2, 16, 7, 9), "offset": randn(2, 2 * 6 * 3, 4, 11), "weight": randn(12, 8, 3, 2),
            "group": 2, "offset_group": 2, "joint_mask": 1, "mask_sigmoid": 1, "mask_gain": 2.0,
            **WINDOW, **fused(2, 12, 4, 11),
        },
    }  # fmt: skip


def example(name, dtype=torch.float32, device="cpu"):
    """The operator's inputs and attributes by name."""
    generator = torch.Generator().manual_seed(0)
    arguments = _arguments(lambda *shape: torch.randn(shape, generator=generator).to(dtype))[name]
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in arguments.items()}


def example_call(name, dtype=torch.float32, device="cpu"):
    arguments = example(name, dtype, device)
    return Call(BY_NAME[name], [arguments.pop(port.name, None) for port in BY_NAME[name].inputs], arguments)


def as_list(result):
    return [result] if torch.is_tensor(result) else list(result)
