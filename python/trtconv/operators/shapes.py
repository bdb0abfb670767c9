"""Shape arithmetic and checks that serve numbers, PyTorch's symbolic sizes and ONNX's dynamic axes alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtconv.errors import Error

Dim = Any  # int, torch.SymInt or Dynamic.
Shape = tuple[Dim, ...]


@dataclass(frozen=True)
class Dynamic:
    """A size that an ONNX file leaves open. Arithmetic that changes it loses its name."""

    name: str | None = None

    def __add__(self, other: Dim) -> "Dynamic":
        return self if other == 0 else Dynamic()

    def __mul__(self, other: Dim) -> "Dynamic":
        return self if other == 1 else Dynamic()

    __radd__ = __sub__ = __add__
    __rmul__ = __floordiv__ = __mul__

    def __str__(self) -> str:
        return "?"


def show(shape: Sequence[Dim]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def require(condition: bool, message: str) -> None:
    if not condition:
        raise Error(f"{message}.")


def differ(a: Dim, b: Dim) -> bool:
    """True only for two numbers. Comparing symbols would tie a traced model to its example."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def require_shape(name: str, shape: Shape | None, expected: Sequence[Dim]) -> None:
    """Passes for an optional input that was left out."""
    if shape is not None and (len(shape) != len(expected) or any(map(differ, shape, expected))):
        raise Error(f"{name} has shape {show(shape)}, but {show(expected)} is expected.")


def require_rank(name: str, shape: Shape, *ranks: int) -> None:
    if len(shape) not in ranks:
        raise Error(f"{name} has shape {show(shape)}, but must have {' or '.join(map(str, ranks))} axes.")


def fixed(name: str, size: Dim) -> int:
    """A size that the kernel is chosen by, such as a channel count."""
    require(not isinstance(size, Dynamic), f"{name} cannot be dynamic")
    return int(size)


def with_channels(shape: Shape, channels: Dim) -> Shape:
    return (shape[0], channels, *shape[2:])
