"""Deformable convolution layers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from trtconv.operators.convolution import require_groups
from trtconv_torch import ops
from trtconv_torch.ops.arguments import Ints, per_axis


class _DeformConv(nn.Module):
    rank: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        require_groups(groups, "groups", in_channels, "input")
        require_groups(groups, "groups", out_channels, "output")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = tuple(per_axis("kernel_size", kernel_size, self.rank))
        self.stride = tuple(per_axis("stride", stride, self.rank))
        self.padding = tuple(per_axis("padding", padding, self.rank))
        self.dilation = tuple(per_axis("dilation", dilation, self.rank))
        bound = (in_channels // groups * math.prod(self.kernel_size)) ** -0.5
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def extra_repr(self) -> str:
        settings = (
            f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", "padding", "dilation", "groups")
        )
        return f"{self.in_channels}, {self.out_channels}, {', '.join(settings)}, bias={self.bias is not None}"

    def convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        return ops.deform_conv(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)


class DeformConv2d(_DeformConv):
    """As `torchvision.ops.DeformConv2d`: the caller gives the offsets, and for DCNv2 the mask."""

    rank = 2

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.convolve(input, offset, mask)


class DeformConv3d(DeformConv2d):
    """As `DeformConv2d`, with offsets in the order (dz, dy, dx)."""

    rank = 3


class DeformConv2dPack(_DeformConv):
    """Makes its own offsets, and its mask if `modulated`, with a convolution that starts at zero.

    It takes the arguments of `DeformConv2d`, and loads the checkpoints of mmcv's, BasicSR's and DCNv2's packed layers.
    """

    rank = 2

    def __init__(self, *args: Any, offset_groups: int = 1, modulated: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_groups(offset_groups, "offset groups", self.in_channels, "input")
        samples = offset_groups * math.prod(self.kernel_size)
        self.offset_channels, self.modulated = samples * self.rank, modulated
        convolution: Any = nn.Conv2d if self.rank == 2 else nn.Conv3d
        window = self.kernel_size, self.stride, self.padding, self.dilation
        self.conv_offset = convolution(self.in_channels, self.offset_channels + samples * modulated, *window)
        for parameter in self.conv_offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor, guide: Tensor | None = None) -> Tensor:
        """The offsets are predicted from `guide` if there is one, as in EDVR."""
        predicted = self.conv_offset(input if guide is None else guide)
        mask = predicted[:, self.offset_channels :].sigmoid() if self.modulated else None
        return self.convolve(input, predicted[:, : self.offset_channels], mask)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in ("weight", "bias"):
            if f"{prefix}conv_offset_mask.{name}" in state_dict:  # DCNv2's name.
                state_dict[f"{prefix}conv_offset.{name}"] = state_dict.pop(f"{prefix}conv_offset_mask.{name}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class DeformConv3dPack(DeformConv2dPack):
    """As `DeformConv2dPack`, in 3D."""

    rank = 3
