"""The magnitudes that a tensor takes over any number of inputs, in a fixed amount of memory."""

import math

import numpy as np

from trtconv.arrays import Array

# A bin is a float's exponent and the first 7 bits of its mantissa. So bins are at most 0.8% wide whatever the range is,
# and the order of the inputs does not matter.
_DROPPED_BITS = 16
_BINS = 2 ** (31 - _DROPPED_BITS)
_BLOCK = 2**22


class Magnitudes:
    def __init__(self, percentile: float) -> None:
        self.largest, self._percentile = 0.0, percentile
        self._counts = np.zeros(_BINS if percentile < 100 else 0, np.int64)

    def add(self, array: Array) -> None:
        """After a NaN or an infinity, `largest` is not finite."""
        flat = array.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            block = np.abs(flat[start : start + _BLOCK], dtype=np.float32)
            self.largest = float(np.maximum(self.largest, block.max()))
            if self._counts.size:
                self._counts += np.bincount(block.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)

    def range(self) -> float:
        """Zeros do not count: INT8 holds them exactly, and a sparse map has little else."""
        below = np.cumsum(self._counts[1:])
        if not below.any():
            return self.largest
        last = 1 + int(np.searchsorted(below, math.ceil(below[-1] * self._percentile / 100)))
        return min(float(np.uint32((last + 1) << _DROPPED_BITS).view(np.float32)), self.largest)
