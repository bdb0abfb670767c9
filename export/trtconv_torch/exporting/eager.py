"""Runs the model in PyTorch, as the check of an export needs it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trtconv.errors import Error
from trtconv_torch.exporting import patching
from trtconv_torch.exporting.flat import FlatModel
from trtconv_torch.internals.dispatch import pytree
from trtconv_torch.internals.hooks import Hook, hooked

FIRST_SEED = 2**63  # Above any that a model sets.
# Functions whose last bits differ between implementations, and those that choose by comparing their input's elements.
_ROUNDING = re.compile(
    r"conv|linear|mm$|matmul|einsum|norm|softmax|sum|mean|var|std|attention|exp$|log$|sqrt|sigmoid|tanh|.elu|silu|"
    r"sin$|cos$|sample|interpolate|avg_pool|cdist|linspace|pow|div"
)
_SELECTING = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "median")
_JITTER_IN_ULPS = {
    torch.float16: 1,
    torch.bfloat16: 1,
    torch.float32: 16,
    torch.float64: 16 * 2**29,
}  # FP64 becomes FP32.


class _AsOnnx(TorchFunctionMode):
    """Breaks ties as ONNX does, for the lower index. A `jitter` of 1 or -1 adds noise of the size of rounding."""

    def __init__(self, jitter: int) -> None:
        super().__init__()
        self._jitter = jitter

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "deform_conv2d" and not args[2].isfinite().all():
            raise Error("the offsets of a deformable convolution are not finite.")  # torchvision would crash.
        if self._jitter and name in _SELECTING and args:
            args = (self._jittered(args[0]), *args[1:])
        if name == "topk" and "out" not in kwargs and (args[0] if args else kwargs["input"]).dim():
            return self._topk(*args, **kwargs)
        if name in ("sort", "argsort") and args:
            kwargs = dict(zip(("dim", "descending"), args[1:], strict=False)) | kwargs | {"stable": True}
            args = args[:1]
        result = func(*args, **kwargs)
        if self._jitter and _ROUNDING.search(name):
            return pytree.tree_map_only(Tensor, self._jittered, result)
        return result

    def _topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        found = [part.narrow(dim, 0, k).contiguous() for part in input.sort(dim=dim, descending=largest, stable=True)]
        values, indices = [part.flip(dim) for part in found] if self._jitter and not sorted else found
        return torch.return_types.topk((values, indices))

    def _jittered(self, tensor: Any) -> Any:
        """Small elements move as far as a typical one, since they may be sums that cancel."""
        if not isinstance(tensor, Tensor) or tensor.dtype not in _JITTER_IN_ULPS or not tensor.numel():
            return tensor
        scale = tensor.abs().nan_to_num(0, 0, 0)
        ulps = self._jitter * _JITTER_IN_ULPS[tensor.dtype] * torch.finfo(tensor.dtype).eps
        return tensor + torch.randn_like(tensor) * ulps * (scale + scale.median())


def _cond(_: Any, pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    """PyTorch's own would compile the branches."""
    return (true_fn if pred else false_fn)(*operands)


@contextmanager
def running(model: FlatModel, wrap: patching.Wrap, device: str | None = None) -> Iterator[None]:
    """Inside, the model can be run. Afterwards it is as it was, and so are PyTorch's random numbers."""
    gpus = [example.device for example in model.examples if example.is_cuda and device is None]
    with patching.exportable(model, wrap, device=device), torch.random.fork_rng(gpus[:1]), hooked({Hook.COND: _cond}):
        yield


def run(model: FlatModel, inputs: Sequence[Tensor], *modes: Any, jitter_seed: int | None = None) -> list[Tensor]:
    """To be called inside `running`. Without a seed for the jitter, each call draws the same random numbers."""
    seed = FIRST_SEED + (0 if jitter_seed is None else 1 + jitter_seed // 2)
    torch.default_generator.manual_seed(seed)
    if gpu := next((tensor.device for tensor in inputs if tensor.is_cuda), None):
        torch.cuda.default_generators[gpu.index].manual_seed(seed)
    model.modes = (_AsOnnx(0 if jitter_seed is None else (-1) ** jitter_seed), *modes)
    return list(model(*inputs))
