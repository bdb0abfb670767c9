"""Weights as a kernel reads them. One recipe serves NumPy arrays, PyTorch tensors and the values of an ONNX graph."""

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

    def apply(self, weight: T, ops: ArrayOps[T]) -> T:
        packed = ops.transpose(ops.reshape(weight, self.view), self.order)
        if self.picks is not None:
            entry = tuple(1 if position == 1 else self.view[axis] for position, axis in enumerate(self.order))
            packed = ops.take(ops.append_zeros(packed, entry, 1), self.picks, 1)
        packed = ops.reshape(packed, self.shape)
        padding = -self.shape[-1] % CHANNEL_ALIGNMENT
        return ops.append_zeros(packed, (*self.shape[:-1], padding), -1) if padding else packed
