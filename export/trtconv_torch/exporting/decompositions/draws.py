"""Random operators, in terms of `rand` and `randn`. The check of an export gives those two the same numbers."""

from typing import Any

import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv_torch.exporting.decompositions.writing import decomposes

_MOST_INTEGERS = 2**24  # That FP32 tells apart.


def _uniform(shape: Any, device: Any) -> Tensor:
    return torch.rand(shape, dtype=torch.float32, device=device)


@decomposes("bernoulli bernoulli.p")
def _bernoulli(input: Tensor, p: float | Tensor | None = None, **_: Any) -> Tensor:
    """The Bernoulli node gives 1 with the probability of 0."""
    return (_uniform(input.shape, input.device) < (input if p is None else p)).to(input.dtype)


@decomposes("dropout")
def _dropout(input: Tensor, p: float, train: bool) -> Any:
    """TensorRT has no Dropout node that drops."""
    return _dropout_and_mask(input, p, train)[0] if train and p else NotImplemented


@decomposes("native_dropout")
def _dropout_and_mask(input: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return NotImplemented
    kept = _bernoulli(input, 1 - p)
    return input * (kept / (1 - p) if p < 1 else kept), kept.bool()


@decomposes("randint randint.low")
def _integers(*arguments: Any, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    low, high, shape = (0, *arguments)[-3:]
    if isinstance(high - low, int) and high - low > _MOST_INTEGERS:
        raise Error("random integers from a range of more than 2**24 cannot be drawn in FP32.")
    return ((_uniform(shape, device) * (high - low)).long() + low).to(dtype or torch.int64)


@decomposes("randint_like randint_like.low_dtype")
def _integers_like(input: Tensor, *bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _integers(*bounds, input.shape, dtype=dtype or input.dtype, device=input.device)


@decomposes("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor")
def _normal(mean: Any, std: Any = 1.0, **_: Any) -> Tensor:
    return torch.randn_like(mean + std) * std + mean


@decomposes("normal.float_float")
def _normal_of_shape(mean: float, std: float, shape: Any, *, generator: None = None, **options: Any) -> Tensor:
    return torch.randn(shape, **options) * std + mean


@decomposes("normal_functional")
def _normal_like(input: Tensor, mean: float = 0.0, std: float = 1.0, **_: Any) -> Tensor:
    return torch.randn_like(input) * std + mean


@decomposes("uniform")
def _uniform_like(input: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    return (_uniform(input.shape, input.device) * (high - low) + low).to(input.dtype)


@decomposes("exponential")
def _exponential(input: Tensor, rate: float = 1.0, **_: Any) -> Tensor:
    """Never zero, since the Gumbel softmax takes its logarithm."""
    return (-(1 - _uniform(input.shape, input.device).clamp(min=2**-24)).log() / rate).to(input.dtype)


@decomposes("randperm")
def _permutation(count: Any, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    return _uniform([count], device).sort(stable=True)[1].to(dtype or torch.int64)


@decomposes("multinomial")
def _choices(weights: Tensor, count: Any, replacement: bool = False, **_: Any) -> Tensor:
    """The Multinomial node always replaces. Of exponential waits with these rates, the shortest are a fair choice."""
    if not replacement:
        return (weights / _exponential(weights.float())).topk(count)[1]
    rates = weights.float().unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    return (rates / _exponential(rates)).argmax(-1)
