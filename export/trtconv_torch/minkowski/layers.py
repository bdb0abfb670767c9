"""The layers and functions that treat each row by itself, and those that keep or join sites."""

import builtins
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trtconv.errors import Error
from trtconv_torch.minkowski import rows
from trtconv_torch.minkowski.convolution import MinkowskiModuleBase
from trtconv_torch.minkowski.tensors import Rows, SparseTensor, TensorField, on_same_sites, shared_manager
from trtconv_torch.sparse_tensor import counted

_ACTIVATIONS = """AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid
    LogSoftmax PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmin Softplus Softshrink Softsign Tanh Tanhshrink
    Threshold"""
_FUNCTIONS = """alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid hardswish
    hardtanh leaky_relu linear log_softmax logsigmoid normalize prelu relu relu6 rrelu selu sigmoid silu softmax softmin
    softplus softshrink softsign tanh tanhshrink threshold"""
_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss kl_div l1_loss
    mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss poisson_nll_loss
    smooth_l1_loss soft_margin_loss"""


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    MODULE: Callable[..., nn.Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Rows) -> Rows:
        return input._with(self.module(input.F))


def _on_features(name: str, is_loss: bool) -> Callable[..., Any]:
    def function(input: Rows, *args: Any, **kwargs: Any) -> Any:
        result = getattr(nn.functional, name)(input.F, *args, **kwargs)
        return result if is_loss else input._with(result)

    return function


ACTIVATIONS = {
    f"Minkowski{name}": type(f"Minkowski{name}", (MinkowskiNonlinearityBase,), {"MODULE": getattr(nn, name)})
    for name in _ACTIVATIONS.split()
}
globals().update(ACTIVATIONS)  # Where pickle looks for them.
MinkowskiFunctional = types.ModuleType("MinkowskiEngine.MinkowskiFunctional")
vars(MinkowskiFunctional).update({name: _on_features(name, False) for name in _FUNCTIONS.split()})
vars(MinkowskiFunctional).update({name: _on_features(name, True) for name in _LOSSES.split()})


class MinkowskiLinear(MinkowskiModuleBase):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Rows) -> Rows:
        return input._with(self.linear(input.F))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.kernel, self.bias, self.coef = (nn.Parameter(torch.rand(size, out_channel)) for size in (in_channel, 1, 1))

    def forward(self, input: Rows) -> Rows:
        return input._with((input.F @ self.kernel + self.bias).sin() * self.coef)


class MinkowskiBatchNorm(MinkowskiModuleBase):
    NORM: Callable[..., nn.Module] = nn.BatchNorm1d

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.bn = self.NORM(num_features, *args, **kwargs)

    def forward(self, input: Rows) -> Rows:
        return input._with(self.bn(input.F))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    NORM = nn.SyncBatchNorm

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        for layer in module.modules():
            if isinstance(layer, MinkowskiBatchNorm):
                layer.bn = nn.SyncBatchNorm.convert_sync_batchnorm(layer.bn, process_group)
        return module


def _across(function: Callable[[list[Tensor]], Tensor]) -> Callable[..., Any]:
    def apply(*tensors: Any) -> Any:
        tensors = tuple(tensors[0]) if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
        return tensors[0]._with(function(on_same_sites(tensors)))

    return apply


def _total(parts: list[Tensor]) -> Tensor:
    return builtins.sum(parts[1:], parts[0])


cat = _across(lambda parts: torch.cat(parts, 1))
sum = _across(_total)
mean = _across(lambda parts: _total(parts) / len(parts))
var = _across(lambda parts: torch.stack(parts, 2).var(2, correction=0))


class MinkowskiStackCat(nn.Sequential):
    join = staticmethod(cat)

    def forward(self, input: Any) -> Any:
        return self.join([branch(input) for branch in self])


class MinkowskiStackSum(MinkowskiStackCat):
    join = staticmethod(sum)


class MinkowskiStackMean(MinkowskiStackCat):
    join = staticmethod(mean)


class MinkowskiStackVar(MinkowskiStackCat):
    join = staticmethod(var)


class MinkowskiUnion(MinkowskiModuleBase):
    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        key = shared_manager(inputs)._union([each.coordinate_key for each in inputs])
        return inputs[0]._with(
            _total([rows.move(each.F, each.coordinate_key.sites, key.sites) for each in inputs]), key
        )


class MinkowskiPruning(MinkowskiModuleBase):
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        sites = input.coordinate_key.sites
        if mask.dim() != 1 or mask.shape[0] != input.shape[0]:
            raise Error(f"MinkowskiPruning got a mask of shape {list(mask.shape)} for {input.shape[0]} rows.")
        kept, count = counted(*torch.ops.trtconv.select_rows(mask.to(input.device, torch.bool).int(), sites.count))
        key = input.coordinate_manager._add(sites.like(sites.coordinates.index_select(0, kept), count), "pruned")
        return input._with(rows.take(input.F, kept[None], key.sites), key)


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Rows) -> Tensor:
        return x.F


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()

    def forward(self, input: TensorField) -> SparseTensor:
        if not isinstance(input, TensorField):
            raise Error("in trtconv's MinkowskiEngine, MinkowskiToSparseTensor takes only a TensorField.")
        return input.sparse()


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        return input.dense(self.shape)[0]
