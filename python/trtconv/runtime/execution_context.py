"""One execution context with its stream, buffers and graphs. It serves one call at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from trtconv import state
from trtconv.arrays import Array
from trtconv.building.backend import Backend
from trtconv.device import cuda
from trtconv.device.device_array import DeviceArray, DeviceView
from trtconv.device.graphs import CAPACITY, GraphCache
from trtconv.errors import Error
from trtconv.profiles import nearest_profile
from trtconv.signature import Profile, Sizes, TensorSpec, format_shape

Given = Array | DeviceView
# For an output's name and shape: a new array with its aligned address, or None to leave that output to the engine.
Allocate = Callable[[str, Sizes], tuple[Any, int] | None]
_GRAPHS_WITH_STATE = 256  # Each sequence has two sets of addresses.
_ALIGNMENT = 256  # What TensorRT asks of a tensor's address. An array that starts elsewhere is copied.


class ExecutionContext:
    def __init__(
        self,
        backend: Backend,
        context: cuda.Context,
        engine: Any,
        inputs: Mapping[str, TensorSpec],
        outputs: Mapping[str, TensorSpec],
        profiles: Sequence[Mapping[str, Profile]],
        graphs: bool,
    ) -> None:
        self._backend, self._context, self._engine = backend, context, engine
        self._inputs, self._outputs, self._profiles = inputs, outputs, profiles
        with backend.lock:
            self.execution = engine.create_execution_context()
        if self.execution is None:
            raise Error(f"{backend.name} cannot run this engine here: {backend.take_errors()}")
        self.stream = cuda.new_stream(context, self, blocking=True)
        self.graphs = GraphCache(context, graphs, _GRAPHS_WITH_STATE if state.pairs(inputs, outputs) else CAPACITY)
        self.shapes: tuple[Sizes, ...] | None = None
        self.output_shapes: dict[str, Sizes] = {}
        self._event = cuda.new_event(context, self)
        self._busy_on: int | None = None  # The stream on which the last call may still be running.
        self._device: dict[str, cuda.DeviceMemory] = {}
        self._pinned: dict[str, cuda.PinnedMemory] = {}
        self._spares: dict[str, list[cuda.DeviceMemory]] = {name: [] for name in outputs}
        self._allocator: Any = None

    def run(
        self,
        inputs: list[Given],
        input_shapes: tuple[Sizes, ...],
        given_outputs: Mapping[str, DeviceView],
        stream: int | None,
        on_device: bool,
        allocate: Allocate | None,
    ) -> dict[str, Any]:
        """Gives the outputs that were not given. It waits, unless they are on the device and there is a stream."""
        waits = stream is None or not on_device
        capturing = stream is not None and bool(cuda.check(driver.cuStreamIsCapturing(stream)))
        stream = stream or self.stream
        if not capturing:
            self._order_after_earlier_work(inputs, input_shapes, stream)
        if input_shapes != self.shapes:
            self._set_shapes(input_shapes, stream)
        addresses = [self._input_address(name, inputs[index], stream) for index, name in enumerate(self._inputs)]
        memory: dict[str, cuda.DeviceMemory] = {}
        results: dict[str, Any] = {}
        for name, shape in self.output_shapes.items():
            if name in given_outputs:
                addresses.append(self._output_address(name, given_outputs[name]))
            elif allocate and -1 not in shape and (made := allocate(name, shape)):
                results[name], address = made
                addresses.append(address or self._buffer(self._device, cuda.DeviceMemory, name, 0).address)
            else:
                memory[name] = self._output_memory(name)
                addresses.append(memory[name].address)

        if self._allocator is not None:
            enqueued = self._enqueue(addresses, stream)
            memory |= self._allocator.take_memory()
        elif capturing:
            enqueued = self._enqueue(addresses, stream)
        else:
            enqueued = self.graphs.launch(tuple(addresses), lambda on: self._enqueue(addresses, on), stream)
        if not enqueued:
            raise Error(f"{self._backend.name} could not run the engine: {self._backend.take_errors()}")

        for name, view in given_outputs.items():
            if view.address % _ALIGNMENT:
                size = math.prod(view.shape) * self._outputs[name].dtype.itemsize
                cuda.check(driver.cuMemcpyDtoDAsync(view.address, self._device[name].address, size, stream))

        shapes = self.output_shapes if self._allocator is None else self.output_shapes | self._allocator.shapes
        for name, block in memory.items():
            dtype = self._outputs[name].dtype
            if on_device:
                results[name] = DeviceArray(
                    self._context, block, self._spares[name], shapes[name], dtype, None if waits else stream
                )
            else:
                results[name] = self._download(name, block, shapes[name], stream)
                self._spares[name][:] = [block]
        if waits:
            self._busy_on = None
            cuda.check(driver.cuStreamSynchronize(stream))
        elif not capturing:
            self._busy_on = stream
            cuda.check(driver.cuEventRecord(self._event, stream))
        return results if on_device else {name: view.copy() for name, view in results.items()}

    def _order_after_earlier_work(self, inputs: list[Given], shapes: tuple[Sizes, ...], stream: int) -> None:
        if self._busy_on is not None:
            # The host writes pinned buffers, and TensorRT's state for a new shape, outside any stream's order.
            if shapes != self.shapes or {*map(type, inputs)} - {DeviceView}:
                cuda.check(driver.cuEventSynchronize(self._event))
            elif self._busy_on != stream:
                cuda.check(driver.cuStreamWaitEvent(stream, self._event, 0))
        for given in inputs:
            if type(given) is DeviceView and given.stream not in (None, stream):
                cuda.check(driver.cuEventRecord(self._event, given.stream))
                cuda.check(driver.cuStreamWaitEvent(stream, self._event, 0))

    def _set_shapes(self, shapes: tuple[Sizes, ...], stream: int) -> None:
        self.shapes = None
        self.graphs.clear()  # A graph is valid only while its context keeps the shapes that it was captured with.
        self._backend.take_errors()
        fits = self._set_profile(shapes, stream) and all(
            spec.profile is None or self.execution.set_input_shape(spec.name, shape)
            for spec, shape in zip(self._inputs.values(), shapes, strict=True)
        )
        dims = {name: self.execution.get_tensor_shape(name) for name in self._outputs} if fits else {}
        if not fits or any(sizes.__len__() < 0 for sizes in dims.values()):
            given = ", ".join(f"{name}:{format_shape(shape)}" for name, shape in zip(self._inputs, shapes, strict=True))
            raise Error(f"the shapes {given} do not fit together in this model: {self._backend.take_errors()}")
        self.output_shapes = {name: tuple(sizes) for name, sizes in dims.items()}
        unknown = [name for name, shape in self.output_shapes.items() if -1 in shape]
        if unknown and self._allocator is None:
            self._allocator = _make_allocator(self._backend.trt, self._context)
            for name in unknown:
                self.execution.set_output_allocator(name, self._allocator)
        self.shapes = shapes

    def _set_profile(self, shapes: tuple[Sizes, ...], stream: int) -> bool:
        if len(self._profiles) == 1:
            return True
        index = nearest_profile(self._profiles, dict(zip(self._inputs, shapes, strict=True)))
        if index != self.execution.active_optimization_profile:
            self.execution.set_optimization_profile_async(index, stream)  # Some releases return nothing.
        return bool(index == self.execution.active_optimization_profile)

    def _enqueue(self, addresses: list[int], stream: int) -> bool:
        names = (*self._inputs, *self._outputs)
        placed = all(self.execution.set_tensor_address(*pair) for pair in zip(names, addresses, strict=True))
        return placed and bool(self.execution.execute_async_v3(stream))

    def _buffer(self, buffers: dict[str, Any], kind: type, name: str, size: int) -> Any:
        if name not in buffers or buffers[name].size < size:
            buffers.pop(name, None)
            buffers[name] = kind(self._context, size)
        return buffers[name]

    def _input_address(self, name: str, given: Given, stream: int) -> int:
        if isinstance(given, DeviceView) and given.address and given.address % _ALIGNMENT == 0:
            return given.address
        size = math.prod(given.shape) * self._inputs[name].dtype.itemsize
        device = self._buffer(self._device, cuda.DeviceMemory, name, size)
        if isinstance(given, DeviceView):
            cuda.check(driver.cuMemcpyDtoDAsync(device.address, given.address or device.address, size, stream))
        else:
            pinned = self._buffer(self._pinned, cuda.PinnedMemory, name, size)
            np.copyto(pinned.view(given.shape, given.dtype), given)
            cuda.check(driver.cuMemcpyHtoDAsync(device.address, pinned.address, size, stream))
        return int(device.address)

    def _output_memory(self, name: str) -> cuda.DeviceMemory:
        size, spares = abs(math.prod(self.output_shapes[name])) * self._outputs[name].dtype.itemsize, self._spares[name]
        while spares:
            block = spares.pop()
            if block.size >= size:
                return block
        return cuda.DeviceMemory(self._context, size)

    def _output_address(self, name: str, view: DeviceView) -> int:
        if view.shape != self.output_shapes[name]:
            raise Error(
                f"the array for '{name}' has shape {format_shape(view.shape)}, "
                f"but the output has {format_shape(self.output_shapes[name])}."
            )
        if view.address and view.address % _ALIGNMENT == 0:
            return view.address
        size = math.prod(view.shape) * self._outputs[name].dtype.itemsize
        return int(self._buffer(self._device, cuda.DeviceMemory, name, size).address)

    def _download(self, name: str, block: cuda.DeviceMemory, shape: Sizes, stream: int) -> Array:
        dtype = self._outputs[name].dtype
        size = math.prod(shape) * dtype.itemsize
        pinned: cuda.PinnedMemory = self._buffer(self._pinned, cuda.PinnedMemory, name, size)
        cuda.check(driver.cuMemcpyDtoHAsync(pinned.address, block.address, size, stream))
        return pinned.view(shape, dtype)


def _make_allocator(trt: Any, context: cuda.Context) -> Any:
    """For outputs whose shapes depend on the data, such as those of NonMaxSuppression."""

    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.shapes: dict[str, Sizes] = {}
            self._memory: dict[str, cuda.DeviceMemory] = {}

        def reallocate_output(self, name: str, _address: int, size: int, *_: Any) -> int:
            self._memory[name] = cuda.DeviceMemory(context, size)
            return self._memory[name].address

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

        def take_memory(self) -> dict[str, cuda.DeviceMemory]:
            memory, self._memory = self._memory, {}
            return memory

    return Allocator()
