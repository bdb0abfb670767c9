"""Sparse layers on packed INT8 rows."""

import torch
from torch import Tensor

from trtconv.operators.int8 import PACKED_ALIGNMENT
from trtconv.operators.spec import Arguments
from trtconv_torch.reference import sparse


def _packed(values: Tensor, step: float) -> Tensor:
    whole = (values / step).round().clamp(-128, 127).nan_to_num().to(torch.int8)
    return torch.nn.functional.pad(whole, (0, -whole.shape[1] % PACKED_ALIGNMENT)).contiguous().view(torch.int32)


def _unpacked(words: Tensor) -> Tensor:
    """In FP64, where every sum is exact."""
    return words.contiguous().view(torch.int8).double()


def quantize_rows(a: Arguments) -> Tensor:
    return _packed(sparse.joined_rows(a), a.step)


def sparse_conv_int8(a: Arguments) -> tuple[Tensor, Tensor]:
    layer = Arguments(**vars(a), features=_unpacked(a.packed_features), joined=None, weight=_unpacked(a.packed_weight))
    if a.packed_residual is not None:
        residual = _unpacked(a.packed_residual)[:, : len(layer.weight)] * a.residual_step
        layer.residual = residual if a.residual is None else residual + a.residual
    values = sparse.sparse_conv(layer)
    return (
        values if a.float_output else values.new_zeros(1, 1),
        _packed(values, a.output_step) if a.output_step else a.packed_weight.new_zeros(1, 1),
    )
