"""PyTorch's dispatcher, streams and tensors, as running operators need them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

pytree = _pytree
DispatchMode = TorchDispatchMode
# The public forms of these cost a launch several microseconds.
exchange_device = torch.cuda._exchange_device
restore_device = torch.cuda._maybe_exchange_device
is_transformed = torch._C._are_functorch_transforms_active  # By `vmap` and its like.
fp32_precision = torch._C._get_fp32_precision_getter
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # A build for CPUs has none.


@contextmanager
def untraced() -> Iterator[None]:
    """For real tensors in the middle of a trace."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def is_observed() -> bool:
    """Whether anything of PyTorch's wants to see or change a call."""
    core = torch._C
    return bool(
        core._len_torch_dispatch_stack()
        or core._len_torch_function_stack()
        or is_transformed()
        or core._is_tracing()
        or core._autograd._profiler_enabled()
    )


def function_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def version(tensor: Tensor) -> int:
    """It rises with each write to the tensor or to a view of it."""
    return tensor._version


def unwrapped(tensor: Tensor) -> Tensor:
    """Inside `vmap` and its like, the tensor that has the memory."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
