"""The PyTorch side of the pins."""

import torch

from tests.support import pins
from tests.support.examples import BY_NAME, as_plugin
from tests.support.kernels import DTYPES, arithmetic_of
from trtconv.operators.spec import Role
from trtconv_torch import kernels
from trtconv_torch.calls import Call


def _call(layer, make):
    operator, shapes = BY_NAME[layer["operator"]], layer["shapes"]
    inputs = [make(port, shapes[port.name]) if port.name in shapes else None for port in operator.inputs]
    return Call(operator, inputs, layer["attributes"])


def plugin_of(layer):
    def make(port, shape):
        wide = port.role == Role.FLOATS or (port.role == Role.POSITIONS and layer["fp32_offsets"])
        dtype = torch.int32 if port.role == Role.INDICES else torch.float32 if wide else DTYPES[layer["arithmetic"]]
        return torch.empty(shape, dtype=dtype, device="meta")

    with arithmetic_of(layer["arithmetic"]):
        return as_plugin(_call(layer, make))


def packed_weight(layer):
    """Its digest. The other tensors are never touched, so they take no memory."""

    def make(port, shape):
        if port.role == Role.WEIGHTS:
            return torch.from_numpy(pins.pattern(shape))
        return torch.empty(shape, dtype=torch.int32 if port.role == Role.INDICES else torch.float32)

    call = _call(layer, make)
    return pins.digest(kernels.Launch(call).inputs[[port.role for port, _ in call.present].index(Role.WEIGHTS)].numpy())


def offset_fingerprint(layer):
    """A number that changes with the meaning of any channel of the offsets or the mask."""
    (output,) = _call(layer, lambda _, shape: torch.from_numpy(pins.pattern(shape)).double() / 64 - 2).reference()
    return float((output * torch.from_numpy(pins.pattern(output.shape))).sum())
