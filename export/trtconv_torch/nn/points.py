"""Layers on points [B, C, N] and their neighbours [B, K, N]."""

import torch
from torch import Tensor, nn

from trtconv_torch import ops


class FlexConv(nn.Module):
    """`ops.flex_conv`, and a bias."""

    _function = staticmethod(ops.flex_conv)

    def __init__(self, in_channels: int, out_channels: int, dimensions: int = 3, bias: bool = True) -> None:
        super().__init__()
        bound = (in_channels * (dimensions + 1)) ** -0.5
        self.theta = nn.Parameter(torch.empty(dimensions, in_channels, out_channels).uniform_(-bound, bound))
        self.beta = nn.Parameter(torch.empty(in_channels, out_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(self, features: Tensor, neighbours: Tensor, positions: Tensor) -> Tensor:
        output = self._function(features, self.theta, self.beta, neighbours, positions)
        return output if self.bias is None else output + self.bias[:, None].to(output.dtype)


class FlexConvTranspose(FlexConv):
    """`ops.flex_conv_transpose`, and a bias."""

    _function = staticmethod(ops.flex_conv_transpose)


class FlexPool(nn.Module):
    def forward(self, features: Tensor, neighbours: Tensor) -> Tensor:
        return ops.flex_pool(features, neighbours)


class Knn(nn.Module):
    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def forward(self, positions: Tensor) -> Tensor:
        return ops.knn(positions, self.k)
