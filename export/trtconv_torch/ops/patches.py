"""Attention on patches of serialised points."""

from torch import Tensor

from trtconv_torch.library import dispatch


def patch_attention(
    qkv: Tensor,
    order: Tensor,
    frames: Tensor,
    heads: int,
    patch_size: int,
    *,
    scale: float | None = None,
    equal_patches: bool = False,
    cells: Tensor | None = None,
    table: Tensor | None = None,
) -> Tensor:
    """[rows, C], in the order of `qkv` [rows, 3 * C]. docs/point-transformers.md defines it.

    Args:
        order: The rows, sorted by their codes and so by `frames`, which has each row's cloud.
        scale: Of the scores. The default is one over the root of a head's width.
        equal_patches: Whether no patch is longer than the smallest cloud.
        cells: With `table`, for relative positions.
    """
    scale = (3 * heads / max(int(qkv.shape[-1]), 1)) ** 0.5 if scale is None else scale
    inputs = qkv, order.int(), frames.int(), None, None if cells is None else cells.int(), table
    return dispatch("patch_attention", *inputs, int(heads), int(patch_size), float(scale), int(equal_patches))
