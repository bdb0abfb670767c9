"""Sparse-mask layers."""

from typing import Any

import torch
from torch import Tensor, nn

from trtconv.errors import Error
from trtconv_torch.ops.masked import ActivePixels, Norm, list_pixels, masked_conv2d


class MaskedConv2d(nn.Conv2d):
    """A Conv2d that computes the pixels where the mask is not zero, and gives `fill` at the others."""

    def __init__(self, *args: Any, fill: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.padding_mode != "zeros" or isinstance(self.padding, str):
            raise Error("MaskedConv2d pads with zeros, by amounts given as numbers.")
        self.fill = fill

    def forward(self, input: Tensor, mask: Tensor | ActivePixels | None = None, norm: Norm | None = None) -> Tensor:
        """Without a mask it is dense."""
        if mask is None:
            return super().forward(input)
        window: Any = self.stride, self.padding, self.dilation
        return masked_conv2d(input, mask, self.weight, self.bias, *window, fill=self.fill, norm=norm)


class CeascTower(nn.Module):
    """One tower of CEASC's head, with its prediction layer. The pyramid's levels share it.

    It returns the predictions, which are `fill` at inactive pixels, and the mask.
    """

    def __init__(self, channels: int, outputs: int, fill: float = 0.0, layers: int = 4, groups: int = 32) -> None:
        super().__init__()
        self.groups = groups
        self.mask = nn.Conv2d(channels, 1, 3, padding=1)
        self.pointwise = nn.Conv2d(channels, channels, 1)
        self.convs = nn.ModuleList(MaskedConv2d(channels, channels, 3, padding=1) for _ in range(layers))
        self.gammas = nn.ParameterList(torch.ones(channels) for _ in range(layers))
        self.betas = nn.ParameterList(torch.zeros(channels) for _ in range(layers))
        self.predict = MaskedConv2d(channels, outputs, 3, padding=1, fill=fill)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A given `mask` takes the place of the predicted one."""
        mask = self.mask(features) >= 0 if mask is None else mask
        pixels, context = list_pixels(mask), self.pointwise(features)
        mean, rstd = torch.ops.trtconv.group_statistics(context, groups=self.groups, unbiased=1)
        for conv, gamma, beta in zip(self.convs, self.gammas, self.betas, strict=True):
            features = torch.relu(conv(features, pixels, (mean, rstd, gamma, beta)) + context)
        return self.predict(features, pixels), mask
