"""PyTorch's ways to give a window, as the attributes of our nodes."""

from collections.abc import Sequence

from trtconv.errors import Error

Ints = int | Sequence[int]


def per_axis(name: str, value: Ints, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if isinstance(value, str) or len(values) not in (1, rank):
        raise Error(f"{name} is {value!r}, but must be one number or {rank}.")
    return [int(item) for item in values] * (rank // len(values))


def window(rank: int, stride: Ints, padding: Ints, dilation: Ints) -> dict[str, list[int]]:
    return {
        "strides": per_axis("stride", stride, rank),
        "pads": per_axis("padding", padding, rank) * 2,
        "dilations": per_axis("dilation", dilation, rank),
    }
