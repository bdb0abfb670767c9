"""The layers that take each frame as a whole: global pooling, the way back, and instance normalisation."""

import enum

import torch
from torch import Tensor, nn

from trtconv.errors import Error
from trtconv_torch.minkowski import rows
from trtconv_torch.minkowski.convolution import MinkowskiModuleBase
from trtconv_torch.minkowski.tensors import Rows, SparseTensor, shared_manager
from trtconv_torch.sparse_tensor import counted

_REDUCTIONS = {"SUM": "sum", "AVG": "mean", "MAX": "max"}
_EPSILON = 1e-8

PoolingMode = enum.Enum(  # type: ignore[misc]
    "PoolingMode",
    [f"GLOBAL_{kind}_POOLING_{way}" for way in ("DEFAULT", "KERNEL", "PYTORCH_INDEX") for kind in _REDUCTIONS],
)


def _by_frame(input: Rows, features: Tensor, reduction: str) -> Tensor:
    return input.coordinate_manager._by_frame(features, input.coordinate_key.sites, reduction)


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    reduction = "mean"

    def __init__(self, mode: enum.Enum | None = None) -> None:
        super().__init__()
        if mode is not None:
            self.reduction = _REDUCTIONS[mode.name.split("_")[1]]

    def forward(self, input: Rows) -> SparseTensor:
        pooled, origin = _by_frame(input, input.F, self.reduction), input.coordinate_manager.origin()
        pooled = counted(pooled, origin.sites.count, origin.sites.coordinates)[0]
        return SparseTensor(pooled, coordinate_map_key=origin, coordinate_manager=input.coordinate_manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    reduction = "sum"


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    reduction = "max"


class MinkowskiBroadcast(MinkowskiModuleBase):
    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        if input_glob.coordinate_key is not shared_manager([input, input_glob]).origin():
            raise Error(f"the second input of {type(self).__name__} must come from a global pooling.")
        return input._with(self._join(input.F, rows.spread(input_glob.F, input.coordinate_key.sites)))

    def _join(self, own: Tensor, of_frame: Tensor) -> Tensor:
        return of_frame


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    def _join(self, own: Tensor, of_frame: Tensor) -> Tensor:
        return own + of_frame


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _join(self, own: Tensor, of_frame: Tensor) -> Tensor:
        return own * of_frame


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _join(self, own: Tensor, of_frame: Tensor) -> Tensor:
        return torch.cat([own, of_frame], 1)


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight, self.bias = nn.Parameter(torch.ones(1, num_features)), nn.Parameter(torch.zeros(1, num_features))

    def forward(self, input: SparseTensor) -> SparseTensor:
        sites = input.coordinate_key.sites
        centred = input.F - rows.spread(_by_frame(input, input.F, "mean"), sites)
        # The clamp changes nothing but in FP16, where the epsilon is zero and a frame of one site would give NaN.
        scale = (_by_frame(input, centred * centred, "mean") + _EPSILON).rsqrt().clamp(max=_EPSILON**-0.5)
        return input._with(centred * rows.spread(scale * self.weight, sites) + self.bias)
