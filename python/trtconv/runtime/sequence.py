"""`Sequence`: the frames of one stream, with the state between them."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtconv import limits
from trtconv.arrays import Array
from trtconv.errors import Error, quoted
from trtconv.signature import COUNT_SUFFIX, Sizes, TensorSpec, join_inputs
from trtconv.state import State

Tensors = dict[str, Any]


class Sequence:
    """Is called as its model is, without the state among the inputs or the outputs. Calls take turns.

    A call that fails leaves the state as it was.

    Attributes:
        inputs, outputs: The model's, without the state.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._pairs = model, tuple[State, ...](model.state)
        self.inputs, self.outputs = frame_specs(model)
        self._state: Tensors | None = None  # By its inputs' names.
        self._lock = threading.Lock()

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Tensors:
        frame = {name: self.inputs[name].accept(value) for name, value in self._frame(inputs, named).items()}
        with self._lock:
            state = self._state
            if state is None:
                shapes = self._state_shapes({name: array.shape for name, array in frame.items()})
                state = {name: np.zeros(shape, self._model.inputs[name].dtype) for name, shape in shapes.items()}
            results: Tensors = self._model(frame | state)
            # Copies, since an output may be one of the caller's arrays.
            self._state = {each.input: np.array(results.pop(each.output)) for each in self._pairs}
        return results

    def reset(self) -> None:
        """The next frame is a first frame, and may have other sizes."""
        with self._lock:
            self._state = None

    def _frame(self, inputs: Any, named: Tensors) -> Tensors:
        if not named and type(inputs) is dict and inputs.keys() == self.inputs.keys():
            return inputs
        given = [*named, *(inputs if isinstance(inputs, Mapping) else ())]
        if own := [each.input for each in self._pairs if each.input in given]:
            raise Error(f"a sequence keeps {quoted(own)} itself. Leave the state out, or call the model directly.")
        return join_inputs(inputs, named, self.inputs)

    def _state_shapes(self, shapes: Mapping[str, Sizes]) -> dict[str, Sizes]:
        """For a first frame of these shapes, which are checked before memory is taken for them."""
        for name, shape in shapes.items():
            self.inputs[name].check_shape(shape)
        limits.check(self._model.limits, shapes)
        return {each.input: each.shape(shapes) for each in self._pairs}


def frame_specs(model: Any) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
    """The inputs and the outputs of an engine or a CPU model, without the state."""
    own = {name for each in model.state for name in (each.input, each.output)}
    inputs, outputs = (
        {name: specs[name] for name in specs if name not in own} for specs in (model.inputs, model.outputs)
    )
    return inputs, outputs


def frames_of(arrays: Mapping[str, Array]) -> list[dict[str, Array]]:
    """The first axis of each is time."""
    lengths = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        found = ", ".join(f"'{name}' has {length}" for name, length in lengths.items()) or "there is no array"
        raise Error(f"each array's first axis must hold the same number of frames, at least one, but {found}.")
    return [{name: array[index] for name, array in arrays.items()} for index in range(max(lengths.values()))]


def run_frames(sequence: Sequence, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The first axis of each input and output is time. An output with a row count is padded with zeros."""
    frames = []
    for index, frame in enumerate(frames_of(arrays)):
        try:
            frames.append(sequence(frame))
        except Error as error:
            raise Error(f"in frame {index} (each array's first axis is time): {error}") from None
    return {
        name: _stacked(name, [frame[name] for frame in frames], name + COUNT_SUFFIX in frames[0]) for name in frames[0]
    }


def _stacked(name: str, arrays: list[Array], has_count: bool) -> Array:
    if has_count:
        rows = max(map(len, arrays))
        arrays = [np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)) for array in arrays]
    if len({array.shape for array in arrays}) > 1:
        raise Error(
            f"the output '{name}' changes its shape between frames, so no one array holds them. Use sequence()."
        )
    return np.stack(arrays)
