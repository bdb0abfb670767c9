"""The CUDA driver: errors, contexts, streams and memory."""

import ctypes
import functools
import weakref
from typing import Any

import numpy as np
from cuda.bindings import driver

from trtconv.arrays import Array
from trtconv.errors import Error

LEGACY_STREAM = 1  # CU_STREAM_LEGACY, which is also how __cuda_array_interface__ names the default stream.
NO_DRIVER = "no NVIDIA driver is installed"


class CudaError(Error):
    """The driver's failure, which is not the fault of a call's inputs."""


def check(result: tuple[Any, ...]) -> Any:
    """Takes what a driver function returns, and gives its value."""
    if result[0]:
        raise CudaError(f"CUDA failed with {result[0].name}: {driver.cuGetErrorString(result[0])[1].decode()}.")
    return result[1] if len(result) > 1 else None


@functools.cache
def absence() -> str | None:
    """Why there is no GPU to use, if so."""
    try:
        (status,) = driver.cuInit(0)
    except Exception:  # The type depends on the version of cuda-bindings.
        return NO_DRIVER
    return f"the NVIDIA driver finds no GPU ({status.name})" if status else None


def has_gpu() -> bool:
    return absence() is None


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    if absence() == NO_DRIVER:
        return None
    number = driver.cuDriverGetVersion()[1] or 0
    return number // 1000, number % 1000 // 10


def _require_gpu() -> None:
    """It also starts the driver, without which no other call works."""
    if reason := absence():
        raise Error(f"this needs a GPU, and {reason}.")


class Context:
    """A `with` block makes it the calling thread's current context."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @classmethod
    def current(cls) -> "Context":
        """The calling thread's, which is how PyCUDA and PyTorch choose a GPU, or else the first GPU's primary one."""
        _require_gpu()
        handle = check(driver.cuCtxGetCurrent())
        return cls(handle) if int(handle) else cls.primary(0)

    @classmethod
    @functools.cache
    def primary(cls, ordinal: int) -> "Context":
        _require_gpu()
        return cls(check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(ordinal)))))

    def __int__(self) -> int:
        return int(self._handle)

    def ordinal(self) -> int:
        with self:
            return int(check(driver.cuCtxGetDevice()))

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Any, *arguments: Any) -> None:
        """Calls `release` in this context once `owner` is gone. At exit the driver releases everything itself."""
        weakref.finalize(owner, self._release, release, arguments).atexit = False

    def _release(self, release: Any, arguments: tuple[Any, ...]) -> None:
        if not driver.cuCtxPushCurrent(self._handle)[0]:  # Its owner may have destroyed the context.
            release(*arguments)
            driver.cuCtxPopCurrent()

    def describe(self) -> tuple[str, int]:
        """The GPU's name and its compute capability, as 90 for sm_90."""
        device, kinds = self.ordinal(), driver.CUdevice_attribute
        major = check(driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
        minor = check(driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
        return check(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode(), 10 * major + minor


def stream_handle(stream: Any) -> int:
    """Of a number, or of a stream of PyTorch, PyCUDA, CuPy or cuda-bindings."""
    if type(stream) is int:
        return stream or LEGACY_STREAM
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    for attribute in ("cuda_stream", "handle", "ptr"):
        stream = getattr(stream, attribute, stream)
    try:
        return int(stream) or LEGACY_STREAM
    except (TypeError, ValueError):
        raise Error(f"{stream!r} is not a CUDA stream.") from None


def new_stream(context: Context, owner: object, *, blocking: bool) -> int:
    """A blocking stream waits for the default stream's earlier work."""
    stream = check(driver.cuStreamCreate(0 if blocking else driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    context.release_with(owner, driver.cuStreamDestroy, stream)
    return int(stream)


def new_event(context: Context, owner: object, *, timing: bool = False) -> Any:
    event = check(driver.cuEventCreate(0 if timing else driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    context.release_with(owner, driver.cuEventDestroy, event)
    return event


class DeviceMemory:
    def __init__(self, context: Context, size: int) -> None:
        self.size = max(size, 256)  # TensorRT wants an address for an empty tensor too.
        self.address = int(check(driver.cuMemAlloc(self.size)))
        context.release_with(self, driver.cuMemFree, self.address)


class PinnedMemory:
    def __init__(self, context: Context, size: int) -> None:
        self.size = max(size, 256)
        self.address = int(check(driver.cuMemAllocHost(self.size)))
        context.release_with(self, driver.cuMemFreeHost, self.address)
        self._bytes = memoryview((ctypes.c_char * self.size).from_address(self.address)).cast("B")

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Valid while this object lives."""
        return np.ndarray(shape, dtype, self._bytes)
