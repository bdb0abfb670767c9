"""Acts on the counts and the flags of overflow among a point-cloud model's outputs."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trtconv.device.device_array import DeviceArray
from trtconv.errors import Error
from trtconv.signature import (
    ASSUMPTION_SUFFIX,
    BATCH_SUFFIX,
    COUNT_SUFFIX,
    FRAMES_SUFFIX,
    INDEX_SUFFIX,
    OVERFLOW_SUFFIX,
    RANGE_SUFFIX,
    SIZE_SUFFIX,
)

# Of the flags that hold no number. Each gets the place that set it.
_MEANINGS = {
    ASSUMPTION_SUFFIX: "this input leaves so few rows at '{}' that the model would take another branch there, or "
    "`squeeze` would drop their axis. Write that line so that it treats any number of rows alike, as `squeeze(1)` "
    "does.",
    INDEX_SUFFIX: "layer '{}' got an index that is out of range. If it is a row's frame, export the model with a "
    "larger batch size.",
    SIZE_SUFFIX: "layer '{}' got a number of rows that does not fit its other inputs or its shape. The model itself "
    "fails on this input.",
    RANGE_SUFFIX: "layer '{}' got an integer that it cannot compute exactly: from 2^24 on in a scatter with a "
    "reduction, from 2^16 on as a coordinate of a space-filling code, or from 2^31 on with "
    "TensorRT 8. Use smaller numbers.",
    FRAMES_SUFFIX: "the model reads its batch size from its voxels at '{}', and this input has another than the "
    "example had. Its last frame must have a voxel.",
}


class Overflow(Error):
    """A flag is set: the engine works, but this input is beyond what it was made for."""


def has_counts(names: Iterable[str]) -> bool:
    return any(name.endswith((COUNT_SUFFIX, OVERFLOW_SUFFIX)) for name in names)


def _number(array: Any) -> int:
    return int(np.asarray(array).item())


def trim_rows(outputs: dict[str, Any]) -> dict[str, Any]:
    """Cuts each output to its real rows. For arrays on the device, that waits for the call."""
    for name, flag in outputs.items():
        if name.endswith(OVERFLOW_SUFFIX) and (needed := _number(flag)):
            layer = name.removesuffix(OVERFLOW_SUFFIX)
            for suffix, meaning in _MEANINGS.items():
                if name.endswith(suffix):
                    raise Overflow(meaning.format(name.removesuffix(suffix)))
            if name.endswith(BATCH_SUFFIX):
                raise Overflow(
                    f"layer '{layer.removesuffix('/batch')}' got rows of frame {needed - 1}, beyond the batch size "
                    f"that it was exported with. Export the model with a batch size of {needed} or more."
                )
            option = "a larger max_voxels" if "Voxelize" in layer else "a larger --capacity (in Python, capacity=)"
            raise Overflow(
                f"layer '{layer}' needs {needed} rows for this input, more than its capacity. Build with {option}."
            )
    for name, array in outputs.items():
        if name + COUNT_SUFFIX in outputs:
            count = max(_number(outputs[name + COUNT_SUFFIX]), 0)
            outputs[name] = array._keep_rows(count) if isinstance(array, DeviceArray) else array[:count]
    return outputs
