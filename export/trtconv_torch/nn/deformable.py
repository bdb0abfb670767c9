"""The deformable layers."""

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


class DeformSample(nn.Module):
    """`ops.deform_sample` with its settings. It has no weights."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        offset_scale: float = 1.0,
        softmax: bool = False,
        remove_center: bool = False,
    ) -> None:
        super().__init__()
        self.settings = kernel_size, stride, padding, dilation, groups, offset_scale, softmax, remove_center

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return ops.deform_sample(input, offset, mask, *self.settings)


class DCNv3(nn.Module):
    """InternImage's layer on [N, H, W, C] tensors, with its default LayerNorm and GELU. It loads its checkpoints."""

    def __init__(
        self,
        channels: int,
        kernel_size: int = 3,
        dw_kernel_size: int | None = None,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        center_feature_scale: bool = False,
        remove_center: bool = False,
    ) -> None:
        super().__init__()
        require_groups(group, "groups", channels, "input")
        size, samples = dw_kernel_size or kernel_size, group * (kernel_size**2 - remove_center)
        norm = nn.Sequential(nn.Identity(), nn.LayerNorm(channels, 1e-6))  # Numbered as in the checkpoints.
        self.dw_conv = nn.ModuleList(
            [nn.Conv2d(channels, channels, size, padding=(size - 1) // 2, groups=channels), norm]
        )
        self.offset, self.mask = nn.Linear(channels, 2 * samples), nn.Linear(channels, samples)
        self.input_proj, self.output_proj = nn.Linear(channels, channels), nn.Linear(channels, channels)
        self.sample = DeformSample(kernel_size, 1, pad, dilation, group, offset_scale, True, remove_center)
        self.center_feature_scale_proj_weight = (
            nn.Parameter(torch.zeros(group, channels)) if center_feature_scale else None
        )
        self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group)) if center_feature_scale else None
        for parameter in (*self.offset.parameters(), *self.mask.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        projected = self.input_proj(input)
        guide = nn.functional.gelu(self.dw_conv[1](self.dw_conv[0](input.movedim(3, 1)).movedim(1, 3)))
        sampled = self.sample(projected, self.offset(guide), self.mask(guide))
        if self.center_feature_scale_proj_weight is not None:
            share = nn.functional.linear(
                guide, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
            ).sigmoid()
            share = share[..., None].expand(*share.shape, input.shape[3] // share.shape[3]).flatten(3)
            sampled = sampled * (1 - share) + projected * share
        return self.output_proj(sampled)
