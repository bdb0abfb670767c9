"""Times one plugin with each kernel and tile that can run it, through the C interface, on random data."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from cuda.bindings import driver

from trtconv import native
from trtconv.device import cuda
from trtconv.device.device_array import DeviceArray, upload
from trtconv.errors import Error
from trtconv.operators.spec import Operator, Port, Role

_TILES = tuple(itertools.product((32, 64, 96, 128, 256), (0, 1, 2, 4)))  # Columns and split-K.
# The deviation of the random values. Trained offsets are a few pixels.
_SCALES = {Role.FEATURES: 1.0, Role.POSITIONS: 2.0, Role.WEIGHTS: 0.03, Role.FLOATS: 1.0}
_LAUNCHES, _ROUNDS = 6, 5
_HOPELESS = 1.5  # A candidate that takes so many times the best is timed only once.
_LEAST_GAIN = 0.03, 0.5  # A share of the time, and microseconds besides.


class Plugin(NamedTuple):
    """All that decides a layer's time."""

    operator: Operator
    attributes: Mapping[str, Any]
    inputs: Sequence[tuple[Port, ir.DataType, tuple[int, ...]]]


class KernelTimer:
    """Made and used with a CUDA context current."""

    def __init__(self) -> None:
        context = cuda.Context.current()
        self._stream = cuda.new_stream(context, self, blocking=True)
        self._events = [cuda.new_event(context, self, timing=True) for _ in range(2)]
        self._delay = cuda.PinnedMemory(context, 2**23), cuda.DeviceMemory(context, 2**23)

    def quickest(self, plugin: Plugin) -> native.Tactic | None:
        """None if that is the cost model's choice."""
        layer = _ReadyLayer(plugin, self._stream)
        candidates = list(layer.candidates())
        times = [[self._time(layer, tactic)] for tactic in candidates]
        for _ in range(_ROUNDS - 1):
            for tactic, own in zip(candidates, times, strict=True):
                if own is times[0] or min(own) < _HOPELESS * min(map(min, times)):
                    own.append(self._time(layer, tactic))
        # A rival's median must beat the least time of the cost model's choice, so other work on the GPU favours that.
        medians, (share, microseconds) = list(map(statistics.median, times)), _LEAST_GAIN
        wins = min(medians) < (1 - share) * min(times[0]) - microseconds
        return candidates[medians.index(min(medians))] if wins else None

    def _time(self, layer: "_ReadyLayer", tactic: native.Tactic) -> float:
        """In microseconds. A copy hides the host's time, since capturing a graph could break other threads."""
        (host, device), (start, end) = self._delay, self._events
        cuda.check(driver.cuMemcpyHtoDAsync(device.address, host.address, host.size, self._stream))
        cuda.check(driver.cuEventRecord(start, self._stream))
        for _ in range(_LAUNCHES):
            layer.launch(tactic)
        cuda.check(driver.cuEventRecord(end, self._stream))
        cuda.check(driver.cuEventSynchronize(end))
        return 1000 / _LAUNCHES * float(cuda.check(driver.cuEventElapsedTime(start, end)))


class _ReadyLayer:
    """A plugin with its tensors, in the layouts of an engine."""

    def __init__(self, plugin: Plugin, stream: int) -> None:
        self._layer, self._stream = native.Layer(plugin.operator.node_type, plugin.attributes), stream
        ports = [*(port for port, _, _ in plugin.inputs), *plugin.operator.outputs_of(plugin.attributes)]
        given = (native.Tensor.of(0, dtype, native.LINEAR, shape) for _, dtype, shape in plugin.inputs)
        self._tensors = (native.Tensor * len(ports))(*given)
        self._layer.describe_outputs(self._tensors)
        self._memory = [_fill(tensor, port) for tensor, port in zip(self._tensors, ports, strict=True)]
        self._workspace = cuda.DeviceMemory(cuda.Context.current(), self._layer.workspace_bytes(self._tensors))

    def launch(self, tactic: native.Tactic) -> None:
        self._layer.launch(self._tensors, self._workspace.address, self._stream, tactic)

    def candidates(self) -> Iterator[native.Tactic]:
        """One tactic for each distinct way to run it, and the cost model's first."""
        usual = self._choices(native.Tactic())
        table = next((choice.costs for choice in usual if choice.kind == "kernel"), {"any": 0})
        seen = {tuple(choice.chosen for choice in usual)}
        yield native.Tactic()
        for kernel in (name for name, cost in table.items() if cost is not None):
            for columns, splits in ((0, 0), *_TILES):
                tactic = native.Tactic(columns, splits, kernel=kernel)
                try:
                    choices = self._choices(tactic)
                except Error:
                    continue  # The kernel has no such tile.
                if (way := tuple(choice.chosen for choice in choices)) not in seen:
                    seen.add(way)
                    yield tactic
                if not any(choice.kind == "tile" for choice in choices):
                    break

    def _choices(self, tactic: native.Tactic) -> list[native.Choice]:
        with native.watching_choices() as choices:
            self.launch(tactic)
        return choices


def _fill(tensor: native.Tensor, port: Port) -> DeviceArray:
    """Gives the tensor its layout and its memory."""
    dtype, shape = ir.DataType(tensor.type), list(tensor.shape[: tensor.rank])
    if port.is_map and dtype.itemsize == 2 and len(shape) in (4, 5):
        tensor.layout, shape[1] = native.CHANNELS_LAST, shape[1] + -shape[1] % 8
    noise = np.random.default_rng(0).normal(0, _SCALES[port.role], 65521).astype(np.float32).astype(dtype.numpy())
    array = upload(np.resize(noise, math.prod(shape)))
    tensor.data = array.__cuda_array_interface__["data"][0]
    return array
