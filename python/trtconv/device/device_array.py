"""Arrays on the GPU: reading other libraries' through __cuda_array_interface__, and offering ours."""

import math
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from trtconv.arrays import Array
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv.signature import Sizes, TensorSpec


class DeviceView(NamedTuple):
    address: int
    shape: Sizes
    stream: int | None  # On which it is still being written.


def device_view(spec: TensorSpec, value: Any) -> DeviceView | None:
    """None for an array on the host. One on the device is used in place, so it must be just what the engine takes."""
    if type(value) is np.ndarray:
        return None
    if type(value) is DeviceView:  # Its maker has checked it.
        return value
    if type(value) is DeviceArray and value.dtype == spec.dtype:
        return DeviceView(value._memory.address, value.shape, value._stream)
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError) as error:
        raise Error(f"'{spec.name}' cannot be read on the device: {error}") from None
    if interface is None:
        return None
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    if interface["typestr"] != spec.dtype.str:
        raise Error(
            f"'{spec.name}' holds {np.dtype(interface['typestr'])}, but the engine has {spec.dtype}. Convert it first."
        )
    if strides is not None and 0 not in shape:
        dense = (spec.dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if any(size > 1 and got != want for size, got, want in zip(shape, strides, dense, strict=True)):
            raise Error(f"'{spec.name}' is not contiguous in C order. Make a contiguous copy first.")
    return DeviceView(int(interface["data"][0] or 0), shape, interface.get("stream"))


class DeviceArray:
    """An engine's output on the GPU. PyTorch, CuPy and PyCUDA take it without a copy.

    Its memory serves another call once nothing refers to it.
    """

    __slots__ = ("__weakref__", "_context", "_memory", "_spares", "_stream", "dtype", "shape")

    def __init__(
        self,
        context: cuda.Context,
        memory: cuda.DeviceMemory,
        spares: list[cuda.DeviceMemory],
        shape: Sizes,
        dtype: np.dtype[Any],
        stream: int | None,
    ) -> None:
        self._context, self._memory, self._spares, self._stream = context, memory, spares, stream
        self.shape, self.dtype = shape, dtype

    def __del__(self) -> None:
        if len(self._spares) < 4:
            self._spares.append(self._memory)

    def _keep_rows(self, count: int) -> "DeviceArray":
        self.shape = (min(count, self.shape[0]), *self.shape[1:])
        return self

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self._memory.address, False)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": data,
            "strides": None,
            "stream": self._stream,
        }

    def numpy(self) -> Array:
        """A copy on the host. It waits for the call that writes this array."""
        array = np.empty(self.shape, self.dtype)
        with self._context:
            stream = self._stream or cuda.LEGACY_STREAM
            cuda.check(driver.cuMemcpyDtoHAsync(array.ctypes.data, self._memory.address, array.nbytes, stream))
            cuda.check(driver.cuStreamSynchronize(stream))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)


def upload(array: Array) -> DeviceArray:
    """A copy of a C-ordered array, in the current context."""
    context = cuda.Context.current()
    with context:
        memory = cuda.DeviceMemory(context, array.nbytes)
        cuda.check(driver.cuMemcpyHtoD(memory.address, array.ctypes.data, array.nbytes))
    return DeviceArray(context, memory, [], array.shape, array.dtype, None)
