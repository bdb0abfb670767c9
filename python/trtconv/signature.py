"""The inputs and outputs of a model, and the checks on what a caller gives it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.errors import Error, quoted

Sizes = tuple[int, ...]
Profile = tuple[Sizes, Sizes, Sizes]  # Smallest, usual, largest.

# An output with unused rows has a second output, under its name and this suffix, that counts the real ones.
COUNT_SUFFIX = "__count"
# Under a layer's name and this suffix: zero, or the rows that it needed, if its capacity was less.
OVERFLOW_SUFFIX = "__overflow"
# Such a flag for a line of the model that was traced for some numbers of rows only.
ASSUMPTION_SUFFIX = f"/rows{OVERFLOW_SUFFIX}"
# Such a flag for a line that reads the batch size from its voxels, if that is another than the example's.
FRAMES_SUFFIX = f"/frames{OVERFLOW_SUFFIX}"
# Zero, or the batch size that a layer needed for the frames of its rows.
BATCH_SUFFIX = f"/batch{OVERFLOW_SUFFIX}"
# Zero, or one if a layer got an index that is out of range.
INDEX_SUFFIX = f"/index{OVERFLOW_SUFFIX}"
# Zero, or one if the numbers of rows that a layer got do not fit each other or its shape.
SIZE_SUFFIX = f"/size{OVERFLOW_SUFFIX}"
# Zero, or one if a layer got an integer that is too large for it to compute exactly.
RANGE_SUFFIX = f"/range{OVERFLOW_SUFFIX}"
# A state is an input with the first suffix, and an output of the same stem with the second, for the next frame.
STATE_SUFFIX, NEXT_SUFFIX = "__state", "__next"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join("?" if size < 0 else str(size) for size in shape) or "scalar"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype[Any]
    shape: Sizes | None  # -1 on a dynamic axis. None if even the rank is unknown.
    profile: Profile | None = None

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.shape is None:
            return
        if len(shape) != len(self.shape) or any(0 <= want != got for want, got in zip(self.shape, shape, strict=True)):
            cure = (
                "For other sizes, export it with dynamic axes."
                if len(shape) == len(self.shape)
                else f"Give it {len(self.shape)} {'axis' if len(self.shape) == 1 else 'axes'}, not {len(shape)}."
            )
            raise Error(
                f"'{self.name}' has shape {format_shape(shape)}, but the model takes {format_shape(self.shape)}. {cure}"
            )
        if self.profile:
            smallest, _, largest = self.profile
            if not all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True)):
                raise Error(
                    f"'{self.name}' has shape {format_shape(shape)}, outside the engine's profile of "
                    f"{format_shape(smallest)} to {format_shape(largest)}. "
                    "Build it again with wider --min-shapes and --max-shapes."
                )

    def accept(self, value: Any) -> Array:
        """`value` as a C-ordered array of this type. Floats may be rounded; any other loss is an error."""
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise Error(f"'{self.name}' is not an array: {error}") from None
        if array.dtype.kind not in "biuf" and array.dtype != self.dtype:  # BF16 is of no such kind.
            raise Error(f"'{self.name}' holds {array.dtype}, but the model takes {self.dtype}.")
        self.check_shape(array.shape)
        if array.dtype == self.dtype:
            return np.asarray(array, order="C")
        with np.errstate(all="ignore"):
            converted = array.astype(self.dtype, order="C")
        kept = np.isinf(converted) == np.isinf(array) if self.dtype.kind == "f" else converted == array
        if not np.all(kept):
            raise Error(f"'{self.name}' holds {array.dtype} values that do not fit the model's {self.dtype}.")
        return converted


def specs_of(values: Iterable[ir.Value]) -> dict[str, TensorSpec]:
    """Of an ONNX graph's inputs or outputs."""
    specs = {}
    for value in values:
        name, dtype = value.name or "", value.dtype or ir.DataType.FLOAT
        sizes = None if value.shape is None else tuple(size if isinstance(size, int) else -1 for size in value.shape)
        specs[name] = TensorSpec(name, dtype.numpy(), sizes)
    return specs


def check_names(given: Collection[str], specs: Mapping[str, TensorSpec]) -> None:
    missing = [name for name in specs if name not in given]
    if missing and all(name.endswith(STATE_SUFFIX) for name in missing):
        raise Error(
            f"the model keeps state between frames, and this call lacks {quoted(missing)}. Run it on a sequence "
            "(--sequence, or sequence() in Python), or give the state: zeros at first, and then the last frame's "
            f"'{NEXT_SUFFIX}' outputs."
        )
    if missing:
        raise Error(f"the input {quoted(missing)} is missing. Given: {quoted(given)}. The model takes {quoted(specs)}.")
    if len(given) != len(specs):
        unknown = [name for name in given if name not in specs]
        raise Error(f"the model has no input {quoted(unknown)}. It takes {quoted(specs)}.")


def join_inputs(mapping: Any, named: dict[str, Any], specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    """Merges the two ways to pass inputs, and checks their names."""
    if mapping is not None:
        if not isinstance(mapping, Mapping):
            raise Error(f"pass the inputs by name, as keywords or in a dict. The model takes {quoted(specs)}.")
        named = {**mapping, **named}
    check_names(named, specs)
    return named
