"""Exports deformable layers with the TorchScript exporter, for models that are pinned to an old PyTorch.

Copy this one file into the model's environment. It needs Python 3.8, PyTorch 1.9 or later, and nothing else.

    import trtconv_legacy
    trtconv_legacy.export(model, (x,), "theirs.onnx", input_names=["x"])

It writes mmcv's and mmdeploy's nodes, which `trtconv convert` and `trtconv build` read on any machine.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator  # noqa: UP035
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.onnx import symbolic_helper

OPSET = 13


def _pair(value: Any) -> list[int]:
    return [int(item) for item in value] if isinstance(value, (tuple, list)) else [int(value)] * 2


def _read_at(maps: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Interpolates [N, C, H, W] at positions [N, h, w] in pixels, with zero outside."""
    grid = torch.stack([(2 * x + 1) / maps.shape[3] - 1, (2 * y + 1) / maps.shape[2] - 1], -1)
    return functional.grid_sample(maps.float(), grid.float(), align_corners=False)


def _origins(sizes: Any, stride: Any, padding: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(sizes[axis], device=like.device) * stride[axis] - padding[axis] for axis in (0, 1))
    return rows[:, None], columns


def _typed(output: Any, like: Any, *sizes: int | None) -> Any:
    """The exporter needs the rank and the channels for the layers that follow a node which it does not know."""
    if hasattr(like.type(), "with_sizes"):
        output.setType(like.type().with_sizes(list(sizes)))
    return output


def _size(value: Any, axis: int) -> int | None:
    return symbolic_helper._get_tensor_dim_size(value, axis)


def _untraced(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Later exporters trace a function's body too, and can fail on it even though its `symbolic` replaces it."""

    @functools.wraps(forward)
    def run(*arguments: Any) -> Tensor:
        state = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            return forward(*arguments)
        finally:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]

    return run


# Each class has an operator's `forward` in plain PyTorch, since no compiled extension may be there, and its node.


class _ModulatedConv(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(
        _: Any,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        *_rest: Any,
    ) -> Tensor:
        height, width = map(int, weight.shape[2:])
        sizes, (step_y, step_x) = offset.shape[2:], _pair(dilation)
        offset = offset.reshape(-1, height, width, 2, *sizes).float()
        maps = input.reshape(offset.shape[0], -1, *input.shape[2:])
        rows, columns = _origins(sizes, _pair(stride), _pair(padding), input)
        groups = int(input.shape[1]) // int(weight.shape[1])
        sums = offset.new_zeros(()) if bias is None else bias.float()[:, None, None]
        for u, v in itertools.product(range(height), range(width)):
            samples = _read_at(maps, rows + u * step_y + offset[:, u, v, 0], columns + v * step_x + offset[:, u, v, 1])
            if mask is not None:
                samples = samples * mask.reshape(-1, height, width, 1, *sizes)[:, u, v]
            tap = weight[:, :, u, v, None, None].float()
            sums = sums + functional.conv2d(samples.reshape(*input.shape[:2], *sizes), tap, groups=groups)
        return sums.to(input.dtype)

    @staticmethod
    def symbolic(
        g: Any,
        input: Any,
        offset: Any,
        mask: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        offset_groups: int = 1,
        *_rest: Any,
    ) -> Any:
        output = g.op(
            "mmcv::MMCVDeformConv2d" if mask is None else "mmcv::MMCVModulatedDeformConv2d",
            *(value for value in (input, offset, mask, weight, bias) if value is not None),
            stride_i=_pair(stride),
            padding_i=_pair(padding),
            dilation_i=_pair(dilation),
            groups_i=groups,
            deform_groups_i=offset_groups,
        )
        return _typed(output, input, _size(offset, 0), _size(weight, 0), _size(offset, 2), _size(offset, 3))


class _Conv(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(_: Any, input: Tensor, offset: Tensor, weight: Tensor, *settings: Any) -> Tensor:
        return _ModulatedConv.forward(None, input, offset, None, weight, None, *settings)

    @staticmethod
    def symbolic(g: Any, input: Any, offset: Any, weight: Any, *settings: Any) -> Any:
        return _ModulatedConv.symbolic(g, input, offset, None, weight, None, *settings)


class _DCNv2(_ModulatedConv):
    """It has no `groups` among its arguments."""

    @staticmethod
    def symbolic(g: Any, *arguments: Any) -> Any:
        return _ModulatedConv.symbolic(g, *arguments[:8], 1, *arguments[8:])


class _DCNv3(torch.autograd.Function):
    """The settings are four pairs for the window, the groups, their channels, the scale, a step and remove_center."""

    @staticmethod
    @_untraced
    def forward(_: Any, input: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> Tensor:
        kernel, stride, padding, dilation = (settings[start : start + 2] for start in range(0, 8, 2))
        groups, scale = settings[8], settings[10]
        taps = [(u, v) for v in range(kernel[1]) for u in range(kernel[0])]
        if len(settings) > 12 and settings[12]:
            del taps[len(taps) // 2]
        maps, offset, mask = (
            part.reshape(*part.shape[:3], groups, -1).permute(0, 3, 4, 1, 2).flatten(0, 1).float()
            for part in (input, offset, mask)
        )
        origins = _origins(offset.shape[2:], stride, padding, input)
        centre = [dilation[axis] * (kernel[axis] - 1) // 2 for axis in (0, 1)]
        sums = maps.new_zeros(())
        for index, tap in enumerate(taps):
            moves = [tap[axis] * dilation[axis] - centre[axis] + offset[:, 2 * index + 1 - axis] for axis in (0, 1)]
            y, x = (origins[axis] + centre[axis] + moves[axis] * scale for axis in (0, 1))
            sums = sums + mask[:, index, None] * _read_at(maps, y, x)
        return sums.reshape(input.shape[0], -1, *sums.shape[2:]).permute(0, 2, 3, 1).contiguous().to(input.dtype)

    @staticmethod
    def symbolic(g: Any, input: Any, offset: Any, mask: Any, *settings: Any) -> Any:
        window = [f"{name}_{axis}_i" for name in ("kernel", "stride", "pad", "dilation") for axis in "hw"]
        return _sampling_node(g, "mmdeploy::TRTDCNv3", (input, offset, mask), window, "offset_scale_f", settings)


class _DCNv4(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(_: Any, input: Tensor, packed: Tensor, *settings: Any) -> Tensor:
        taps = settings[0] * settings[1] - bool(len(settings) > 12 and settings[12])
        parts = packed[..., : 3 * taps * settings[8]].reshape(*packed.shape[:3], settings[8], -1)
        return _DCNv3.forward(None, input, parts[..., : 2 * taps], parts[..., 2 * taps :], *settings)

    @staticmethod
    def symbolic(g: Any, input: Any, packed: Any, *settings: Any) -> Any:
        window = [f"{name}{axis}_i" for name in "kspd" for axis in "hw"]
        return _sampling_node(g, "custom_op::DCNv4_Plugin", (input, packed), window, "offscale_f", settings)


def _sampling_node(g: Any, node: str, inputs: tuple[Any, ...], window: list[str], scale: str, settings: Any) -> Any:
    attributes: dict[str, Any] = {name: int(settings[index]) for index, name in enumerate([*window, "group_i"])}
    attributes[scale] = float(settings[10])
    output = g.op(node, *inputs, remove_center_i=int(len(settings) > 12 and settings[12]), **attributes)
    return _typed(output, inputs[0], *(_size(inputs[1], axis) for axis in range(3)), settings[8] * settings[9])


class _Attention(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(
        _: Any, value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, *_rest: Any
    ) -> Tensor:
        sums = value.new_zeros(())
        for level, (height, width) in enumerate(shapes.tolist()):
            start = int(starts[level])
            maps = value[:, start : start + height * width].permute(0, 2, 3, 1).flatten(0, 1)
            at, factors = (part[:, :, :, level].transpose(1, 2).flatten(0, 1) for part in (locations, weights))
            maps = maps.reshape(*maps.shape[:2], height, width)
            sums = sums + (_read_at(maps, at[..., 1] * height - 0.5, at[..., 0] * width - 0.5) * factors[:, None]).sum(
                3
            )
        return sums.reshape(value.shape[0], -1, locations.shape[1]).transpose(1, 2).contiguous().to(value.dtype)

    @staticmethod
    def symbolic(g: Any, *arguments: Any) -> Any:
        value, locations = arguments[0], arguments[3]
        heads, channels = _size(value, 2), _size(value, 3)
        output = g.op("mmdeploy::MMCVMultiScaleDeformableAttention", *arguments[:5])
        return _typed(output, value, _size(value, 0), _size(locations, 1), heads and channels and heads * channels)


class _MaskedConv(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(
        _: Any, input: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: Any = 0, stride: Any = 1
    ) -> Tensor:
        return functional.conv2d(input, weight, bias, stride, padding) * (mask[:, None] > 0)

    @staticmethod
    def symbolic(g: Any, input: Any, mask: Any, weight: Any, bias: Any, padding: Any = 0, stride: Any = 1) -> Any:
        inputs = (value for value in (input, mask, weight, bias) if value is not None)
        output = g.op("mmcv::MMCVMaskedConv2d", *inputs, padding_i=_pair(padding), stride_i=_pair(stride))
        return _typed(output, input, _size(input, 0), _size(weight, 0), _size(mask, 1), _size(mask, 2))


# The names of autograd functions, words in the names of their first parameters, and what stands in for them.
_FUNCTIONS: list[tuple[str, str, Any]] = [
    ("DeformConv2dFunction DeformConvFunction _DeformConv", ",offset,weight,stride,pad,dilation,groups", _Conv),
    (
        "ModulatedDeformConv2dFunction ModulatedDeformConvFunction _ModulatedDeformConv",
        ",offset,mask,weight,bias,stride,pad,dilation,groups",
        _ModulatedConv,
    ),
    ("_DCNv2 DCNv2Function", ",offset,mask,weight,bias,stride,pad,dilation,deformable", _DCNv2),
    ("DCNv3Function", ",offset,mask,kernel_h,kernel_w", _DCNv3),
    ("DCNv4Function", ",offset_mask,kernel_h,kernel_w", _DCNv4),
    (
        "MultiScaleDeformableAttnFunction MultiScaleDeformableAttnFunction_fp32 "
        "MultiScaleDeformableAttnFunction_fp16 MSDeformAttnFunction",
        "value,shapes,start,locations,weights",
        _Attention,
    ),
    ("MaskedConv2dFunction", ",mask,weight,bias,pad", _MaskedConv),
]


def _instance_style_dcnv2(original: Any) -> Any:
    if isinstance(inspect.getattr_static(original, "forward", None), staticmethod):
        return original
    return lambda stride, padding, dilation=1, deformable_groups=1: (
        lambda *tensors: _DCNv2.apply(*tensors, stride, padding, dilation, deformable_groups)
    )


def _dcnv3_in_pytorch(original: Any) -> Any:
    def forward(*arguments: Any) -> Any:
        if arguments[7] != arguments[8]:  # It swaps unequal paddings, unlike the kernel that it imitates.
            return original(*arguments)
        return _DCNv3.apply(*arguments[:14], 0, *arguments[14:])

    return forward


def _attention_in_pytorch(_: Any) -> Any:
    def forward(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Any:
        sizes = shapes[:, 0] * shapes[:, 1]
        return _Attention.apply(value, shapes, sizes.cumsum(0) - sizes, locations, weights)

    return forward


# Names in the module of a layer's class, and what makes a stand-in from the original.
_GLOBALS: dict[str, Callable[[Any], Any]] = {
    "DCNv2Function": _instance_style_dcnv2,
    "dcnv3_core_pytorch": _dcnv3_in_pytorch,
    "multi_scale_deformable_attn_pytorch": _attention_in_pytorch,
}


def _torchvision(g: Any, input: Any, weight: Any, offset: Any, mask: Any, bias: Any, *constants: Any) -> Any:
    numbers = [symbolic_helper._parse_arg(value, "i") for value in constants]
    settings = numbers[0:2], numbers[2:4], numbers[4:6], numbers[6], numbers[7]
    if numbers[8]:
        return _ModulatedConv.symbolic(g, input, offset, mask, weight, bias, *settings)
    shaped = g.op("Reshape", bias, g.op("Constant", value_t=torch.tensor([-1, 1, 1])))
    return g.op("Add", _Conv.symbolic(g, input, offset, weight, *settings), shaped)


def _subclasses(root: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(root)
    for child in children:
        yield child
        yield from _subclasses(child)


def _takes(function: Any, words: list[str]) -> bool:
    """Forks keep a class's name and reorder its parameters."""
    names = list(inspect.signature(function).parameters)[1:]
    return len(names) >= len(words) and all(word in names[index] for index, word in enumerate(words))


@contextlib.contextmanager
def recognising(model: nn.Module) -> Iterator[None]:
    """Inside this block, `torch.onnx.export` knows the model's deformable layers, and they run without extensions."""
    torch.onnx.register_custom_op_symbolic("torchvision::deform_conv2d", _torchvision, 9)
    with contextlib.ExitStack() as undo:
        for kind in set(_subclasses(torch.autograd.Function)):
            for names, words, stand_in in _FUNCTIONS:
                known = kind.__name__ in names.split() and kind.__module__ != __name__
                if known and _takes(getattr(kind, "forward", None), words.split(",")):
                    for method in ("forward", "symbolic"):
                        replacement = staticmethod(getattr(stand_in, method))
                        undo.enter_context(mock.patch.object(kind, method, replacement, create=True))
        homes = {sys.modules.get(kind.__module__) for module in model.modules() for kind in type(module).__mro__}
        for home in homes - {None}:
            for name, replace in _GLOBALS.items():
                if name in vars(home):
                    undo.enter_context(mock.patch.object(home, name, replace(vars(home)[name])))
        yield


def export(model: nn.Module, args: Any, path: str | os.PathLike[str], **options: Any) -> None:
    """Writes the model as it is in eval mode, whole or not at all. `options` are those of `torch.onnx.export`."""
    while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        model = model.module
    options.setdefault("opset_version", OPSET)
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False
    modes, target = {module: module.training for module in model.modules()}, Path(path).absolute()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder, recognising(model), torch.no_grad():
            torch.onnx.export(model.eval(), args, str(Path(folder, target.name)), **options)
            for file in Path(folder).iterdir():
                file.replace(target.with_name(file.name))
    finally:
        for module, training in modes.items():
            module.training = training
