"""Attention, products, norms and padding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known
from torch.nn import functional

from trtconv_torch.exporting.decompositions.pooling import for_each_axis
from trtconv_torch.exporting.decompositions.writing import along, aten, decomposes, decomposes_each

_NEAREST, _BORDER, _REFLECTION = 1, 1, 2  # As ATen numbers a mode and two paddings of grid_sample.


@decomposes("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's translation takes only four axes and a positive scale, and gives no zeros where every key is masked."""
    rank, mask = max(each.dim() for each in (query, key, value)), attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    if scale is not None and scale < 0:
        query, scale = -query, -scale
    if rank <= 4 and not dropout_p:
        tensors = (each[(None,) * (4 - each.dim())] for each in (query, key, value))
        options = {"scale": scale, "enable_gqa": enable_gqa}
        result = aten.scaled_dot_product_attention(*tensors, mask, 0.0, is_causal, **options)[(0,) * (4 - rank)]
    else:
        if enable_gqa:
            key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
        scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-2, -1)
        bias = scores.new_full(scores.shape[-2:], -math.inf).triu(1) if is_causal else mask
        result = torch.dropout((scores if bias is None else scores + bias).softmax(-1), dropout_p, True) @ value
    return result if mask is None else torch.where(mask.amax(-1, keepdim=True) == -math.inf, 0, result)


@decomposes("linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """No runtime has a Gemm of integers."""
    return NotImplemented if input.is_floating_point() else input @ weight.t() + (0 if bias is None else bias)


@decomposes("addmm addmv baddbmm", False)
@decomposes("addbmm", True)
def _scaled_product(sums_batch: bool, input: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """With beta=0, the input is not read, and may hold NaN. ONNX Runtime 1.30 forgets beta beside an empty product."""
    if beta != 0 and input.is_floating_point() and not is_known(a.shape[-1] == 0):
        return NotImplemented
    product = (a @ b).sum(0, dtype=a.dtype) if sums_batch else a @ b
    beta, alpha = (each if input.is_floating_point() else int(each) for each in (beta, alpha))
    return product * alpha + input * beta if beta else product * alpha


@decomposes_each("conv2d conv3d")
def _convolution(operator: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any) -> Any:
    return operator(input, weight, bias, *(for_each_axis(weight.dim() - 2, each) for each in rest[:3]), *rest[3:])


@decomposes("convolution")
def _transposed(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """With dilation, PyTorch takes an output padding of a whole stride or more, and ONNX does not."""
    stride, padding, dilation, transposed, extra, groups = options
    rank = weight.dim() - 2
    stride, padding, extra = (for_each_axis(rank, each) for each in (stride, padding, extra))
    if not transposed or all(more < step for more, step in zip(extra, stride, strict=True)):
        return aten.convolution(input, weight, bias, stride, padding, dilation, transposed, extra, groups)
    whole = aten.convolution(input, weight, None, stride, [0] * rank, dilation, True, [0] * rank, groups)
    pads = [amount for cut, more in zip(padding[::-1], extra[::-1], strict=True) for amount in (-cut, more - cut)]
    return functional.pad(whole, pads) + (0 if bias is None else along(bias, 1, whole.dim()))


@decomposes("einsum")
def _einsum(equation: str, tensors: Sequence[Tensor], **_: Any) -> Any:
    """In ONNX, every ellipsis stands for the same number of axes, and none is summed over."""
    if (dtype := tensors[0].dtype) in (torch.uint8, torch.int8, torch.int16):
        return _einsum(equation, [each.int() for each in tensors]).to(dtype)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = {k: tensors[k].dim() - len(term) + 3 for k, term in enumerate(terms) if "..." in term}
    operands = list(tensors)
    for k, span in spans.items():
        for _step in range(max(spans.values()) - span):
            operands[k] = operands[k].unsqueeze(terms[k].index("..."))
    if not spans or not arrow or "..." in output:
        return aten.einsum(equation, operands)
    result, summed = aten.einsum(f"{inputs}->...{output}", operands), list(range(max(spans.values())))
    return result.sum(summed, dtype=result.dtype) if summed else result


@decomposes("_cdist_forward")
def _distances(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """Unlike in the norms, a NaN spreads for p = 0, and is skipped for p = ∞."""
    gaps = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    if p == 0:
        return gaps.abs().ceil().clamp(max=1).sum(-1)
    return torch.linalg.vector_norm(gaps.where(gaps == gaps, 0) if p == math.inf else gaps, p, -1)


@decomposes("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """PyTorch reflects a position and then rounds it. ONNX rounds first, which moves the ties."""
    if (mode, padding) == (_NEAREST, _REFLECTION):
        grid, padding = 1 - ((grid + 1) % 4 - 2).abs(), _BORDER
    return aten.grid_sampler(input, grid, mode, padding, align_corners)


@decomposes("im2col")
def _unfold(input: Tensor, *lists: Sequence[int]) -> Any:
    return aten.im2col(input.unsqueeze(0), *lists).squeeze(0) if input.dim() == 3 else NotImplemented
