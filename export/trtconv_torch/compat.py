"""Our operators with the arguments of other projects' compiled extensions, to import in their place."""

from typing import Any

import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv_torch import ops

_NO_NORM = -999


def forward(
    input: Tensor,
    hard: Tensor,
    weights: Tensor,
    bias: Tensor,
    stride: int,
    padding: int,
    isbias: bool,
    base: float,
    num_groups: int,
    gnweight: Tensor,
    gnbias: Tensor,
    pw_mean: Tensor,
    pw_rstd: Tensor,
    eps: float,
    nonzero_x: Tensor,
    nonzero_y: Tensor,
) -> list[Tensor]:
    """CEASC's `sparse_conv.forward`. Use it as `from trtconv_torch import compat as sparse_conv`.

    The rows `nonzero_x` and the columns `nonzero_y` select the pixels of every image. `hard` and `eps` are unused.
    """
    batch = input if input.dim() == 4 else input[None]
    size = [
        (cells + 2 * padding - taps) // stride + 1
        for cells, taps in zip(batch.shape[2:], weights.shape[2:], strict=True)
    ]
    if nonzero_x.shape != nonzero_y.shape:
        raise Error(f"nonzero_x has shape {list(nonzero_x.shape)}, but nonzero_y has {list(nonzero_y.shape)}.")
    for name, indices, limit in (("nonzero_x", nonzero_x, size[0]), ("nonzero_y", nonzero_y, size[1])):
        if ((indices < 0) | (indices >= limit)).any():
            raise Error(f"{name} holds an index outside the output's size {size}.")
    mask = torch.zeros(1, 1, *size, dtype=torch.int32, device=input.device)
    mask[0, 0, nonzero_x.long(), nonzero_y.long()] = 1
    norm = None
    if num_groups != _NO_NORM:
        norm = pw_mean.reshape(-1, num_groups), pw_rstd.reshape(-1, num_groups), gnweight, gnbias
    output = ops.masked_conv2d(batch, mask, weights, bias if isbias else None, stride, padding, fill=base, norm=norm)
    return [output if input.dim() == 4 else output[0]]


class MinkowskiDirectMaxPoolingFunction(torch.autograd.Function):
    """Takes the arguments of MinkowskiEngine's class of this name."""

    @staticmethod
    def forward(
        ctx: Any, in_map: Tensor, out_map: Tensor, in_feat: Tensor, out_nrows: int, is_sorted: bool = False
    ) -> Tensor:
        output, argmax = ops.direct_max_pool(in_map, out_map, in_feat, out_nrows, is_sorted)
        ctx.in_rows = in_feat.shape[0]
        ctx.save_for_backward(argmax)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, ops.direct_max_pool_backward(gradients[0], ctx.saved_tensors[0], ctx.in_rows), None, None
