"""Runs a function of our operators in every way that its kernels can be launched."""

import contextlib
import math
from unittest import mock

import torch

from samples.demo import relative_error
from trtconv import native
from trtconv.operators.spec import Role
from trtconv_torch import kernels

TOLERANCES = {"fp32": 1e-5, "tf32": 1e-3, "fp16": 1e-3}
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16}
ARITHMETICS = list(TOLERANCES)
GUARD = 256  # Elements of poison on either side of a tensor.


def poison(dtype):
    return math.nan if dtype.is_floating_point else -(2**31) + 5


class Guarded:
    """A tensor's copy between bands of poison. In an engine's channels-last layout the padding is poison too."""

    def __init__(self, tensor, channels_last):
        self.shape, self.channels_last = tensor.shape, channels_last
        stored = (tensor.shape[0], *tensor.shape[2:], -(-tensor.shape[1] // 8) * 8) if channels_last else tensor.shape
        self.memory = torch.full(
            (math.prod(stored) + 2 * GUARD,), poison(tensor.dtype), dtype=tensor.dtype, device=tensor.device
        )
        self.stored = self.memory[GUARD:-GUARD].view(stored)
        self.view = self.stored[..., : tensor.shape[1]].movedim(-1, 1) if channels_last else self.stored

    def describe(self):
        address = self.memory.data_ptr() + GUARD * self.memory.element_size()
        return native.Tensor.of(address, kernels.ONNX_TYPES[self.memory.dtype], int(self.channels_last), self.shape)

    def check_written(self):
        bands = torch.cat([self.memory[:GUARD], self.memory[-GUARD:]])
        assert bands.isnan().all() if bands.is_floating_point() else (bands == poison(bands.dtype)).all(), (
            "written out of bounds"
        )
        if self.channels_last:
            assert (self.stored[..., self.shape[1] :] == 0).all(), "the padding is not zero"


class GuardedLaunch(kernels.Launch):
    channels_last = False
    tactic = None

    def guard(self):
        ports = [port for port, _ in self._call.present] + list(self._call.operator.outputs)
        self.guarded = [
            Guarded(
                tensor, self.channels_last and port.role in (Role.FEATURES, Role.POSITIONS) and tensor.dim() in (4, 5)
            )
            for port, tensor in zip(ports, self.inputs + self.outputs, strict=True)
        ]
        for copy, tensor in zip(self.guarded, self.inputs, strict=False):
            copy.view.copy_(tensor)
        self.tensors = (native.Tensor * len(ports))(*(copy.describe() for copy in self.guarded))
        self.workspace = torch.full(
            (self.layer.workspace_bytes(self.tensors) + GUARD,), 255, dtype=torch.uint8, device=self._call.device
        )

    def start(self):
        super().__call__(self.tactic)

    def __call__(self):
        self.guard()
        self.start()
        assert (self.workspace[-GUARD:] == 255).all(), "written beyond the workspace"
        for output, copy in zip(self.outputs, self.guarded[len(self.inputs) :], strict=True):
            copy.check_written()
            output.copy_(copy.view)
        return self.outputs


def launched_as(launch=GuardedLaunch, **settings):
    return mock.patch.object(kernels, "Launch", type("Launch", (launch,), settings))


@contextlib.contextmanager
def arithmetic_of(name):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if name == "tf32" else "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


WAYS = {
    "linear": {},
    "channels-last": {"channels_last": True},
    "portable": {"channels_last": True, "tactic": native.Tactic(0, 0, 1)},
    "unsplit": {"channels_last": True, "tactic": native.Tactic(256, 1, 0)},
    "narrow and split": {"tactic": native.Tactic(32, 3, 0)},
}


def on_gpu(arguments):
    return {name: value.cuda() if torch.is_tensor(value) else value for name, value in arguments.items()}


def in_fp64(arguments):
    return {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in arguments.items()
    }


def assert_close(got, want, tolerance, label=""):
    error = relative_error(got, want)
    assert error <= tolerance, f"{label}: error {error:.2e}"


def check_kernel(function, arguments, want, arithmetic):
    """`function(**arguments)` is within tolerance of `want` in every way, and the same on a second run."""
    arguments = on_gpu(arguments)
    with arithmetic_of(arithmetic), torch.no_grad():
        first = function(**arguments)
        assert_close(first, want, TOLERANCES[arithmetic], "as PyTorch launches it")
        assert torch.equal(first, function(**arguments))
        for way, settings in WAYS.items():
            with launched_as(**settings):
                assert_close(function(**arguments), want, TOLERANCES[arithmetic], way)
