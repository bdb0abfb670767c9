"""3D convolution, normalisation, and the columns of a volume."""

from collections.abc import Callable

from torch import Tensor

from trtconv.errors import Error, located
from trtconv.operators.shapes import require_rank
from trtconv_torch.library import dispatch
from trtconv_torch.ops.arguments import Ints, per_axis, window


def _batched(function: Callable[[Tensor], Tensor], input: Tensor, rank: int) -> Tensor:
    return function(input[None])[0] if input.dim() == rank - 1 else function(input)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv3d`."""
    with located("conv3d"):
        require_rank("weight", tuple(weight.shape), 5)
        attributes = window(3, stride, 0 if isinstance(padding, str) else padding, dilation)
        if padding == "same" and set(attributes["strides"]) == {1}:
            totals = [step * (size - 1) for step, size in zip(attributes["dilations"], weight.shape[2:], strict=True)]
            attributes["pads"] = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        elif isinstance(padding, str) and padding != "valid":
            raise Error(f"padding is '{padding}', but must be numbers, 'valid', or 'same' with a stride of 1.")
    return _batched(lambda x: dispatch("conv", x, weight, bias=bias, group=groups, **attributes), input, 5)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose3d`."""
    with located("conv_transpose3d"):
        require_rank("weight", tuple(weight.shape), 5)
        attributes = {
            "output_padding": per_axis("output_padding", output_padding, 3),
            **window(3, stride, padding, dilation),
        }
    return _batched(lambda x: dispatch("conv_transpose", x, weight, bias=bias, group=groups, **attributes), input, 5)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """As `torch.nn.functional.group_norm`, with FP32 statistics, and channels-last if the input is."""
    return dispatch("group_norm", input, weight, bias, groups=num_groups, epsilon=eps)


def vol2col(input: Tensor, kernel_size: Ints, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1) -> Tensor:
    """`unfold` in 3D: [N, C, D, H, W] to [N, C * taps, windows]."""
    with located("vol2col"):
        attributes = {"kernel_shape": per_axis("kernel_size", kernel_size, 3), **window(3, stride, padding, dilation)}
    return _batched(lambda x: dispatch("vol2col", x, **attributes), input, 5)


def col2vol(
    columns: Tensor, output_size: Ints, kernel_size: Ints, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1
) -> Tensor:
    """`fold` in 3D: the adjoint of `vol2col`, which sums overlaps."""
    with located("col2vol"):
        attributes = {"kernel_shape": per_axis("kernel_size", kernel_size, 3), **window(3, stride, padding, dilation)}
        attributes["output_size"] = per_axis("output_size", output_size, 3)
    return _batched(lambda x: dispatch("col2vol", x, **attributes), columns, 3)
