"""Runs the model in PyTorch as the check of an export needs it, and measures how far two results are apart."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trtconv.errors import Error
from trtconv_torch.exporting import patching
from trtconv_torch.exporting.flat import FlatModel

# Functions whose last bits differ between implementations, and those that choose by comparing their input's elements.
_ROUNDING = re.compile(
    r"conv|linear|mm$|matmul|einsum|norm|softmax|sum|mean|var|std|attention|exp$|log$|sqrt|sigmoid|tanh|.elu|silu|"
    r"sin$|cos$|sample|interpolate|avg_pool|cdist|linspace"
)
_SELECTING = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "median")
_JITTER_IN_ULPS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 16, torch.float64: 16}


class _AsOnnx(TorchFunctionMode):
    """Breaks ties as ONNX does, for the lower index. With `jitter` it adds noise of the size of rounding errors."""

    def __init__(self, jitter: bool) -> None:
        super().__init__()
        self._jitter = jitter

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "deform_conv2d" and not args[2].isfinite().all():
            raise Error("the offsets of a deformable convolution are not finite.")  # torchvision would crash.
        if self._jitter and name in _SELECTING and args:
            args = (_jittered(args[0], 1), *args[1:])
        if name == "topk" and "out" not in kwargs:
            return self._topk(*args, **kwargs)
        if name in ("sort", "argsort") and args:
            kwargs = dict(zip(("dim", "descending"), args[1:], strict=False)) | kwargs | {"stable": True}
            args = args[:1]
        result = func(*args, **kwargs)
        if self._jitter and _ROUNDING.search(name):
            return pytree.tree_map_only(Tensor, _jittered, result)
        return result

    def _topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        found = [part.narrow(dim, 0, k).contiguous() for part in input.sort(dim=dim, descending=largest, stable=True)]
        values, indices = [part.flip(dim) for part in found] if self._jitter and not sorted else found
        return torch.return_types.topk((values, indices))


def _jittered(tensor: Any, floor: float = 0) -> Any:
    """`floor` lets zeros move too, by that share of a typical element's noise."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in _JITTER_IN_ULPS or not tensor.numel():
        return tensor
    scale = tensor.abs().nan_to_num(0, 0, 0)
    scale = scale + floor * scale.median()
    return tensor + torch.randn_like(tensor) * (_JITTER_IN_ULPS[tensor.dtype] * torch.finfo(tensor.dtype).eps) * scale


def _cond(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any = ()) -> Any:
    return (if_true if condition else if_false)(*operands)


@contextmanager
def running(model: FlatModel, device: str | None = None, wrap: patching.Wrap | None = None) -> Iterator[None]:
    """Inside, the model has its stand-ins and copies of its tensors. PyTorch's random numbers are left as they were."""
    gpus = [example.device for example in model.examples if example.is_cuda and device is None]
    with patching.exportable(model.model, wrap), torch.random.fork_rng(gpus[:1]), torch.no_grad():
        patching.copy_tensors(model.model, device)
        with mock.patch.object(torch, "cond", _cond):  # PyTorch's would compile the branches.
            yield


def run(model: FlatModel, inputs: Sequence[Tensor], *modes: Any, jitter_seed: int | None = None) -> list[Tensor]:
    """To be called inside `running`."""
    if jitter_seed is not None:
        torch.default_generator.manual_seed(jitter_seed)
    model.modes = (_AsOnnx(jitter_seed is not None), *modes)
    return list(model(*(tensor.clone() for tensor in inputs)))


def tolerance(dtypes: Sequence[torch.dtype]) -> float:
    """For the relative error. It is wide, since it is to find a wrong function and not a loss of accuracy."""
    return 1e-1 if torch.bfloat16 in dtypes else 2e-2 if torch.float16 in dtypes else 1e-3


def distance(got: Tensor, want: Tensor) -> float:
    """The relative error of floats, and the share of integers that differ. Infinite for another shape."""
    if got.shape != want.shape:
        return math.inf
    if not want.numel():
        return 0.0
    if not want.is_floating_point():
        return float((got != want).double().mean())
    got, want = got.double(), want.double()
    finite = got.isfinite() & want.isfinite()
    if not (finite | (got == want) | (got.isnan() & want.isnan())).all():
        return 1.0
    return float((got - want)[finite].norm() / want[finite].norm().clamp(min=1e-6))


def describe(error: float, got: Tensor, want: Tensor) -> str:
    if got.shape != want.shape:
        return f"the shape is {list(got.shape)} in place of {list(want.shape)}"
    return f"the relative error is {error:.2g}" if want.is_floating_point() else f"{error:.1%} of the elements differ"
