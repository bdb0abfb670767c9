"""mmcv's masked convolution, and CEASC's layers, which would freeze the example's mask into the graph."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from trtconv_torch import ops
from trtconv_torch.ops.arguments import Ints
from trtconv_torch.recognisers.tables import FAULTY, function, layer


@function(",mask,weight,bias,pad,stride?", "MaskedConv2dFunction")
def _mmcv(features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, padding: Ints, stride: Any) -> Tensor:
    return ops.masked_conv2d(features, mask[:, None] > 0, weight, bias, stride or 1, padding)


@layer("Gumbel", "eps")
def _gumbel(module: Any, x: Tensor, *_: Any, **__: Any) -> Any:
    active = x >= 0
    # CEASC's class has a Mask beside it. The class that it came from, in DynConv, returns the tensor.
    home = next(kind for kind in type(module).__mro__ if kind.__name__ == "Gumbel").__init__.__globals__  # type: ignore[misc]
    return SimpleNamespace(hard=active.float(), active=active) if "Mask" in home else active.float()


@layer("SparseConv2d", "isbias", "base")
def _sparse_conv2d(module: Any, input: Tensor, hard: Any, pw: Any = None, gn: Any = None) -> Tensor:
    """With a norm, CEASC multiplies by the mask afterwards, so the fill is zero."""
    norm = (
        None if gn is None else (pw[0].reshape(-1, gn.num_groups), pw[1].reshape(-1, gn.num_groups), gn.weight, gn.bias)
    )
    mask, fill = getattr(hard, "active", hard.hard), module.base if gn is None else 0
    return ops.masked_conv2d(
        input, mask, module.weight, module.bias, module.stride, module.padding, module.dilation, fill=fill, norm=norm
    )


# CEASC's extension gives every image the first one's mask and statistics, and swaps the kernel's height and width.
FAULTY["SparseConv2d"] = lambda module, input, *_, **__: len(input) > 1 or len(set(module.weight.shape[2:])) > 1
