"""Launches the kernels of plugins/gradients."""

from typing import Any

import torch
from torch import Tensor

from trtconv import native
from trtconv_torch import kernels

Gradients = dict[str, Tensor | None]  # By the inputs' names, in any type and layout.


def launch(kernel: str, *tensors: Tensor | None, **attributes: Any) -> None:
    described = [native.Tensor() if tensor is None else kernels.describe(tensor) for tensor in tensors]
    native.launch_gradients(
        kernel, attributes, described, torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())
    )


def dense(tensor: Tensor) -> Tensor:
    return kernels.aligned(tensor.contiguous())


def sums_like(tensor: Tensor, wanted: bool) -> Tensor | None:
    return tensor.new_zeros(tensor.shape, dtype=torch.float32) if wanted else None
