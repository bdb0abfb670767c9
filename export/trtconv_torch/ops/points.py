"""Direct max pooling, Flex-Convolution and kNN."""

import torch
from torch import Tensor

from trtconv.errors import located
from trtconv.operators.shapes import require_rank, require_shape
from trtconv_torch.library import dispatch
from trtconv_torch.ops.arguments import as_indices


def direct_max_pool(
    in_map: Tensor, out_map: Tensor, features: Tensor, out_rows: int, is_sorted: bool = False
) -> tuple[Tensor, Tensor]:
    """For each output row, the largest of the rows mapped to it, and that element's number in `features`.

    A row that nothing maps to has 0 and -1. `is_sorted` promises that `out_map` ascends.
    """
    with located("direct_max_pool"):
        maps = as_indices("in_map", in_map), as_indices("out_map", out_map)
    rows = {"like": maps[0].new_zeros(out_rows)} if isinstance(out_rows, torch.SymInt) else {"out_rows": int(out_rows)}
    wide = in_map.dtype == torch.int64
    output, argmax = dispatch(
        "direct_max_pool", *maps, features, **rows, is_sorted=int(is_sorted), argmax_rows=int(wide)
    )
    if wide:
        channels = torch.arange(features.shape[1], device=features.device)
        argmax = torch.where(argmax < 0, -1, argmax.long() * features.shape[1] + channels)
    return output, argmax


def direct_max_pool_backward(grad: Tensor, argmax: Tensor, in_rows: int) -> Tensor:
    """Adds each output's gradient to the element that `argmax` names, and skips -1."""
    with located("direct_max_pool_backward"):
        require_rank("grad", tuple(grad.shape), 2)
        require_shape("argmax", tuple(argmax.shape), tuple(grad.shape))
    size = in_rows * grad.shape[1]
    targets = torch.where((argmax >= 0) & (argmax < size), argmax.long(), size).flatten()
    sums = grad.new_zeros(size + 1, dtype=torch.promote_types(grad.dtype, torch.float32))
    return sums.index_add(0, targets, grad.flatten().to(sums.dtype))[:size].view(in_rows, grad.shape[1]).to(grad.dtype)


_library = torch.library.Library("trtconv", "FRAGMENT")
_library.define("direct_max_pool_backward(Tensor grad, Tensor argmax, SymInt in_rows) -> Tensor")
_library.impl("direct_max_pool_backward", direct_max_pool_backward, "CompositeImplicitAutograd")


def _flex(
    features: Tensor, theta: Tensor, beta: Tensor, neighbours: Tensor, positions: Tensor, transposed: int
) -> Tensor:
    with located("flex_conv"):
        theta = theta[0] if theta.dim() == 4 and theta.shape[0] == 1 else theta
        require_rank("theta", tuple(theta.shape), 3)
        require_shape("beta", tuple(beta.shape), tuple(theta.shape[1:]))
        neighbours = as_indices("neighbours", neighbours)
    weight = torch.cat([theta, beta[None]]).permute(2, 0, 1)
    return dispatch("flex_conv", features, weight, neighbours, positions, transposed=transposed)


def flex_conv(features: Tensor, theta: Tensor, beta: Tensor, neighbours: Tensor, positions: Tensor) -> Tensor:
    """Each point sums its neighbours' features, with weights beta + theta * (their position - its own)."""
    return _flex(features, theta, beta, neighbours, positions, 0)


def flex_conv_transpose(features: Tensor, theta: Tensor, beta: Tensor, neighbours: Tensor, positions: Tensor) -> Tensor:
    """Each point adds its features to its neighbours, with the weights of `flex_conv`."""
    return _flex(features, theta, beta, neighbours, positions, 1)


def flex_pool(features: Tensor, neighbours: Tensor) -> Tensor:
    """The maximum over each point's neighbours, or zero if it has none."""
    return dispatch("flex_pool", features, as_indices("neighbours", neighbours))


def knn(positions: Tensor, k: int) -> Tensor:
    """int32 [B, k, N] from [B, D, N]: the point itself, and then the nearest others, with ties to the lower index."""
    return dispatch("knn", positions.detach(), k=k)
