"""Weights as a kernel reads them. One recipe serves NumPy arrays, PyTorch tensors and the values of an ONNX graph."""

import math
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from trtconv.arrays import Array

CHANNEL_ALIGNMENT = 8

T = TypeVar("T")
Ints = tuple[int, ...]


class ArrayOps(Protocol[T]):
    def reshape(self, values: T, shape: Ints) -> T: ...
    def transpose(self, values: T, order: Ints) -> T: ...
    def take(self, values: T, indices: Ints, axis: int) -> T: ...
    def append_zeros(self, values: T, shape: Ints, axis: int) -> T: ...


class NumpyOps:
    def reshape(self, values: Array, shape: Ints) -> Array:
        return values.reshape(shape)

    def transpose(self, values: Array, order: Ints) -> Array:
        return values.transpose(order)

    def take(self, values: Array, indices: Ints, axis: int) -> Array:
        return values.take(indices, axis)

    def append_zeros(self, values: Array, shape: Ints, axis: int) -> Array:
        return np.concatenate([values, np.zeros(shape, values.dtype)], axis)


@dataclass(frozen=True)
class Packing:
    """Reshaped to `view`, transposed, reshaped, and zero-padded on the last axis."""

    view: Ints
    order: Ints
    shape: Ints
    # After the transposition, these entries of axis 1 are taken. The one past its end is zero.
    picks: Ints | None = None
    before: "Packing | None" = None  # It rearranges the weight first, without padding.

    @property
    def is_one_copy(self) -> bool:
        return self.picks is None and self.before is None and not self.shape[-1] % CHANNEL_ALIGNMENT

    def apply(self, weight: T, ops: ArrayOps[T]) -> T:
        packed, padding = self._arranged(weight, ops), -self.shape[-1] % CHANNEL_ALIGNMENT
        return ops.append_zeros(packed, (*self.shape[:-1], padding), -1) if padding else packed

    def _arranged(self, weight: T, ops: ArrayOps[T]) -> T:
        weight = self.before._arranged(weight, ops) if self.before else weight
        packed = ops.transpose(ops.reshape(weight, self.view), self.order)
        if self.picks is not None:
            entry = tuple(1 if position == 1 else self.view[axis] for position, axis in enumerate(self.order))
            packed = ops.take(ops.append_zeros(packed, entry, 1), self.picks, 1)
        return ops.reshape(packed, self.shape)


def block_diagonal(weight: Ints, groups: int, merged: int) -> Packing:
    """A grouped convolution's weight, as that of one in which each `merged` groups are one."""
    columns, channels, *kernel = weight
    blocks = (groups // merged, merged, math.prod(weight) // groups)
    picks = tuple(row if row == place else merged for row in range(merged) for place in range(merged))
    view = (groups // merged, merged, merged, columns // groups, channels, math.prod(kernel))
    spread = Packing(blocks, (0, 1, 2), view, picks)
    return Packing(view, (0, 1, 3, 5, 2, 4), (columns, *kernel, merged * channels), before=spread)
