"""`Engine.sequence()`: a stream's state in device memory."""

import math
from collections.abc import Mapping
from typing import Any

from cuda.bindings import driver

from trtconv.device import cuda
from trtconv.device.device_array import DeviceView, device_view
from trtconv.errors import Error, quoted
from trtconv.runtime.execution_context import Allocate
from trtconv.runtime.sequence import Sequence, Tensors


class DeviceSequence(Sequence):
    """Each state has two buffers. A frame reads one and writes the other, and they swap once it has succeeded."""

    def __init__(self, engine: Any, context: cuda.Context) -> None:
        super().__init__(engine)
        self._context = context
        self._memory: dict[str, cuda.DeviceMemory] = {}  # A reset keeps it, and so the CUDA graphs stay valid.
        self._stream: int | None = None  # On which the last frame may still be running.

    def __call__(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Any = None,
        outputs: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Tensors:
        """Takes and gives arrays as the engine does."""
        frame = self._frame(inputs, named)
        if outputs and (unknown := outputs.keys() - self.outputs.keys()):
            raise Error(f"the sequence has no output {quoted(sorted(unknown))}. It has {quoted(self.outputs)}.")
        return self.submit(frame, stream, outputs)

    def submit(
        self, frame: Tensors, stream: Any, outputs: Mapping[str, Any] | None = None, allocate: Allocate | None = None
    ) -> Tensors:
        """As the engine's."""
        handle = None if stream is None else cuda.stream_handle(stream)
        with self._lock:
            # A stream knows its context, but for the default ones. The legacy one cannot be captured.
            if handle not in (None, cuda.LEGACY_STREAM) and driver.cuStreamIsCapturing(handle)[1]:
                raise Error("a sequence swaps its buffers, so it cannot be captured. Capture a call of the engine.")
            views = self._start(frame) if self._state is None else self._state
            results: Tensors = self._model.submit(frame, handle, outputs, allocate, views)
            self._state, self._stream = {}, handle
            for each in self._pairs:
                read, written = views[each.input], views[each.output]
                self._state[each.input], self._state[each.output] = (
                    DeviceView(written.address, written.shape, handle),
                    read,
                )
        return results

    def _start(self, frame: Tensors) -> dict[str, DeviceView]:
        given = {name: device_view(spec, frame[name]) or spec.accept(frame[name]) for name, spec in self.inputs.items()}
        shapes, views = self._state_shapes({name: array.shape for name, array in given.items()}), {}
        stream = self._stream or cuda.LEGACY_STREAM
        with self._context:
            for each in self._pairs:
                shape = shapes[each.input]
                size = math.prod(shape) * self._model.inputs[each.input].dtype.itemsize
                for name in (each.input, each.output):
                    if name not in self._memory or self._memory[name].size < size:
                        self._memory[name] = cuda.DeviceMemory(self._context, size)
                    views[name] = DeviceView(self._memory[name].address, shape, stream)
                cuda.check(driver.cuMemsetD8Async(views[each.input].address, 0, size, stream))
        return views
