"""The deformable operators of mmcv, detectron2, BasicSR, DCNv2, D3D, InternImage and DCNv4."""

import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trtconv_torch import ops
from trtconv_torch.ops.arguments import Ints, per_axis
from trtconv_torch.recognisers.tables import GLOBALS, Function, Note, function, layer

_WINDOW = "stride,pad,dilation"
_SAMPLING = "kernel_h,kernel_w,stride_h,stride_w,pad_h,pad_w,dilation_h,dilation_w,group,group_channels,offset_scale"


@function(f",offset,weight,bias?,{_WINDOW}", "DeformConv2dFunction", "DeformConvFunction", "_DeformConv")
def _v1(input: Tensor, offset: Tensor, weight: Tensor, bias: Any, *window: Ints) -> Tensor:
    """D3D's bias is a tensor, and mmcv's is a flag that must be off."""
    return _v2(input, offset, None, weight, bias if isinstance(bias, Tensor) else None, *window)


@function(f",offset_mask,weight,bias,{_WINDOW}", "_DCNv2")
def _packed_v2(input: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None, *window: Ints) -> Tensor:
    """The offsets, and then the mask's logits."""
    end = packed.shape[1] // 3 * 2
    return _v2(input, packed[:, :end], packed[:, end:].sigmoid(), weight, bias, *window)


@function(
    f",offset,mask,weight,bias,{_WINDOW}",
    "ModulatedDeformConvFunction",
    "_ModulatedDeformConv",
    "_DCNv2",
    "DCNv2Function",
)
def _v2(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None, *window: Ints
) -> Tensor:
    stride, padding, dilation = window
    return ops.deform_conv(input.to(weight.dtype), offset, weight, bias, stride, padding, dilation, mask)


@function(f",offset,mask,weight,bias,{_WINDOW}", "ModulatedDeformConv2dFunction")
def _mmcv_v2(input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, *window: Ints) -> Tensor:
    """mmcv's kernel reads an image's offsets and mask as flat memory, and never checks their size."""
    if input.dim() == offset.dim() == mask.dim() == weight.dim() == 4:
        axes = zip(
            input.shape[2:], weight.shape[2:], *(per_axis("the window", part, 2) for part in window), strict=True
        )
        size = [(length + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for length, taps, stride, pad, gap in axes]
        if _is_larger(offset, size) and _is_larger(mask, size):
            message = (
                "offsets and a mask are larger than the layer's output, as in DyHead. It reads the start of each "
                "image's as flat memory, as mmcv's kernel does."
            )
            warnings.warn(message, Note, stacklevel=1)
            offset, mask = (
                maps.flatten(1).narrow(1, 0, maps.shape[1] * math.prod(size)).reshape(*maps.shape[:2], *size)
                for maps in (offset, mask)
            )
    return _v2(input, offset, mask, weight, bias, *window)


def _is_larger(maps: Tensor, size: Sequence[int]) -> bool:
    has, needs = maps.shape[2:], tuple(size)
    return has != needs and all(given >= wanted > 0 for given, wanted in zip(has, needs, strict=True))


@layer("DeformConv2d", "deform_groups", "transposed")
def _mmcv_v1(module: Any, x: Tensor, offset: Tensor) -> Tensor:
    """mmcv's own forward pads an image that is smaller than the kernel, which changes nothing but would limit sizes."""
    return _v2(x, offset, None, module.weight, None, module.stride, module.padding, module.dilation)


@layer("DCNv2Pack", "conv_offset", "deformable_groups")
def _guided_v2(module: Any, x: Tensor, feat: Tensor) -> Tensor:
    """BasicSR's own forward branches on the offsets' size, only to log a warning."""
    window = module.stride, module.padding, module.dilation
    return _packed_v2(x, module.conv_offset(feat), module.weight, module.bias, *window)


def _instance_style_v2(original: Any) -> Function:
    """CenterNet's DCNv2 for PyTorch 0.4 makes an object of the window, and calls that."""
    if isinstance(inspect.getattr_static(original, "forward", None), staticmethod):
        return original
    return lambda stride, padding, dilation=1, *_, **__: lambda *tensors: _v2(*tensors, stride, padding, dilation)


def _sample(
    input: Tensor, offset: Tensor, mask: Tensor | None, settings: tuple[Any, ...], remove_center: Any
) -> Tensor:
    """`settings` has the kernel, stride, padding and dilation as pairs, the groups, their channels and the scale."""
    kernel, stride, padding, dilation = (settings[start : start + 2] for start in range(0, 8, 2))
    return ops.deform_sample(
        input,
        offset,
        mask,
        kernel,
        stride,
        padding,
        dilation,
        settings[8],
        settings[10],
        remove_center=bool(remove_center),
    )


@function(f",offset,mask,remove_center?,{_SAMPLING}", "DCNv3Function")
def _v3(input: Tensor, offset: Tensor, mask: Tensor, remove_center: Any, *settings: Any) -> Tensor:
    return _sample(input, offset, mask, settings, remove_center)


@function(f",offset_mask,remove_center?,{_SAMPLING}", "DCNv4Function")
def _v4(input: Tensor, offset_mask: Tensor, remove_center: Any, *settings: Any) -> Tensor:
    return _sample(input, offset_mask, None, settings, remove_center)


def _v3_in_pytorch(original: Function) -> Function:
    def forward(input: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> Tensor:
        if settings[4] != settings[5]:  # It swaps unequal paddings, unlike the kernel that it imitates.
            return original(input, offset, mask, *settings)
        return _sample(input, offset, mask, settings, len(settings) > 11 and settings[11])

    return forward


GLOBALS.update(
    DCNv2Function=_instance_style_v2,
    dcnv3_core_pytorch=_v3_in_pytorch,
)
