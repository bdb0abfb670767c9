"""The deformable operators of mmcv, detectron2, BasicSR, DCNv2, InternImage and DCNv4."""

import inspect
from typing import Any

from torch import Tensor

from trtconv_torch import ops
from trtconv_torch.ops.arguments import Ints
from trtconv_torch.recognisers.tables import GLOBALS, Function, function, layer


@function(",offset,weight,stride,pad,dilation", "DeformConv2dFunction", "DeformConvFunction", "_DeformConv")
def _v1(
    _: Any,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    *_rest: Any,
) -> Tensor:
    return ops.deform_conv(input.to(weight.dtype), offset, weight, None, stride, padding, dilation)


@function(
    ",offset,mask,weight,bias,stride,pad,dilation",
    "ModulatedDeformConv2dFunction",
    "ModulatedDeformConvFunction",
    "_ModulatedDeformConv",
    "_DCNv2",
    "DCNv2Function",
)
def _v2(
    _: Any,
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    *_rest: Any,
) -> Tensor:
    return ops.deform_conv(input.to(weight.dtype), offset, weight, bias, stride, padding, dilation, mask)


@layer("DCNv2Pack", "conv_offset", "deformable_groups")
def _guided_v2(module: Any, x: Tensor, feat: Tensor) -> Tensor:
    """BasicSR's own forward branches on the offsets' size, only to log a warning."""
    predicted = module.conv_offset(feat)
    end = predicted.shape[1] // 3 * 2
    window = module.stride, module.padding, module.dilation
    return _v2(None, x, predicted[:, :end], predicted[:, end:].sigmoid(), module.weight, module.bias, *window)


def _instance_style_v2(original: Any) -> Function:
    """CenterNet's DCNv2 for PyTorch 0.4 makes an object of the window, and calls that."""
    if isinstance(inspect.getattr_static(original, "forward", None), staticmethod):
        return original
    return lambda stride, padding, dilation=1, *_, **__: lambda *tensors: _v2(None, *tensors, stride, padding, dilation)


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


@function(",offset,mask,kernel_h,kernel_w", "DCNv3Function")
def _v3(_: Any, input: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> Tensor:
    return _sample(input, offset, mask, settings, len(settings) > 12 and settings[12])


@function(",offset_mask,kernel_h,kernel_w", "DCNv4Function")
def _v4(_: Any, input: Tensor, offset_mask: Tensor, *settings: Any) -> Tensor:
    return _sample(input, offset_mask, None, settings, len(settings) > 12 and settings[12])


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
