"""Quantisation-aware training's `fake_quantize` as a Q/DQ pair. PyTorch cannot trace its own with dynamic shapes."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20
from torch import Tensor

_INT8 = (-128, 127)


@torch.library.custom_op("trtconv_markers::quantized", mutates_args=())
def _quantized(input: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    if scale.dim():
        return torch.fake_quantize_per_channel_affine(input, scale, zero_point, axis, *_INT8)
    return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, *_INT8)


_quantized.register_fake(lambda input, *_: torch.empty_like(input))


def per_channel(input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int) -> Any:
    if (quant_min, quant_max) != _INT8 or zero_point.is_floating_point():
        return NotImplemented
    return _quantized(input.detach(), scale.detach().to(input.dtype), zero_point.int(), axis)


def per_tensor(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Any:
    scale, zero_point = (torch.as_tensor(each, device=input.device).reshape(()) for each in (scale, zero_point))
    return per_channel(input, scale, zero_point, 0, quant_min, quant_max)


def _write(input: Any, scale: Any, zero_point: Any, axis: int) -> Any:
    zero: Any = opset20.Cast(zero_point, to=ir.DataType.INT8)
    return opset20.DequantizeLinear(opset20.QuantizeLinear(input, scale, zero, axis=axis), scale, zero, axis=axis)


TRANSLATIONS = {torch.ops.trtconv_markers.quantized.default: _write}
