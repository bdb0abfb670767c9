"""Runs a function of our operators in every way that its kernels can be launched."""

import contextlib
import math

import pytest
import torch
from torch.utils._pytree import tree_map_only

from samples.demo import relative_error
from trtconv import native
from trtconv_torch import kernels

TOLERANCES = {"fp32": 1e-5, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3}
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
ARITHMETICS = list(TOLERANCES)
DTYPES["reference"] = torch.float64
# The reference on the CPU, and the kernels in each arithmetic.
every_arithmetic = pytest.mark.parametrize(
    "arithmetic", ["reference", *(pytest.param(name, marks=pytest.mark.gpu) for name in ARITHMETICS)]
)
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
            Guarded(tensor, self.channels_last and port.is_map and tensor.dim() in (4, 5))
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
    return kernels.launched_by(type("Launch", (launch,), settings))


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
    "split in clusters": {"channels_last": True, "tactic": native.Tactic(256, 4, 0)},
    "narrow and split in clusters": {"tactic": native.Tactic(32, 8, 0)},
}


def on_gpu(arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cuda(), arguments)


def in_fp64(arguments):
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, arguments
    )


def exactly(function, arguments):
    """In FP64, and on the GPU if there is one."""
    return function(**in_fp64(on_gpu(arguments) if torch.cuda.is_available() else arguments))


def assert_close(got, want, tolerance, label=""):
    error = relative_error(got, want)
    assert error <= tolerance, f"{label}: error {error:.2e}"


def check(function, arguments, want, arithmetic):
    """On the CPU if the arithmetic is "reference"."""
    if arithmetic == "reference":
        assert_close(function(**arguments), want, 1e-12)
    else:
        check_kernel(function, arguments, want, arithmetic)


def check_kernel(function, arguments, want, arithmetic):
    """`function(**arguments)` is within tolerance of `want` in every way, and the same on a second run."""
    arguments = on_gpu(arguments)
    with arithmetic_of(arithmetic), torch.no_grad():
        first = function(**arguments)
        errors = {"as PyTorch launches it": relative_error(first, want)}
        assert torch.equal(first, function(**arguments))
        for way, settings in WAYS.items():
            with launched_as(**settings):
                errors[way] = relative_error(function(**arguments), want)
    assert all(error <= TOLERANCES[arithmetic] for error in errors.values()), {
        way: f"{e:.1e}" for way, e in errors.items()
    }
