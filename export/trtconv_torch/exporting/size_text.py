"""A dynamic size that the model turns into text, or into the key of a dict.

Nothing can follow text, which may be compared, hashed or parsed. So it limits the size to the example's, unless it only
goes into a message. A tensor as text is refused where the model keeps that text.
"""

import itertools
import traceback
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import sympy

from trtconv_torch.exporting import failures, places, statements
from trtconv_torch.exporting.guards import Recorder
from trtconv_torch.internals import tracing
from trtconv_torch.internals.hooks import Hook, Intercepted, hooked


def following(recorder: Recorder) -> AbstractContextManager[None]:
    turns = itertools.count()
    keys = set[sympy.Basic]()  # PyTorch hashes these again when it copies the model's dicts.

    def limited(size: Any) -> Any:
        example = tracing.example_value(size)
        if example is None:
            return tracing.fixed(size)  # A size that depends on the data is refused.
        value = tracing.expression(size)
        recorder.assume((value if example else ~value) if isinstance(example, bool) else sympy.Eq(value, example))
        return example

    def text(write: Intercepted, size: Any, *form: str) -> str:
        if (frame := _model_frame(write.caller)) is None:
            return str(write(size, *form))
        example = tracing.example_value(size) if statements.makes_message(frame) else limited(size)
        return "?" if example is None else format(example, *form)

    def key(hashed: Intercepted, size: Any) -> int:
        frame = _model_frame(hashed.caller)
        # einops and its like try a cache, and compute without it if a size cannot be hashed.
        if tracing.expression(size) in keys or (frame and not statements.expects_type_error(frame)):
            keys.add(tracing.expression(size))
            return hash(limited(size))
        return int(hashed(size))

    def number(convert: Intercepted, size: Any) -> Any:
        """As "%d" takes it."""
        frame, example = _model_frame(convert.caller), tracing.example_value(size)
        if (
            frame is None
            or example is None
            or not statements.makes_message(frame)
            or statements.running_assertion(frame)
        ):
            return convert(size)
        return (float if convert.name == "__float__" else int)(example)

    def values(write: Intercepted, tensor: Any, *form: str) -> str:
        if (frame := _model_frame(write.caller)) is None:
            return str(write(tensor, *form))
        if not statements.keeps_result(frame):
            return f"<tensor {next(turns)}>"  # No two are equal, so no cache can mistake one for another.
        recorder.refusals.append(refusal := failures.on_text(str(places.of_stack(traceback.walk_stack(frame)))))
        raise refusal

    numbers = dict.fromkeys((Hook.SIZE_AS_INT, Hook.SIZE_AS_FLOAT, Hook.SIZE_AS_INDEX), number)
    return hooked({Hook.SIZE_AS_TEXT: text, Hook.SIZE_AS_KEY: key, Hook.TENSOR_AS_TEXT: values, **numbers})


def _model_frame(frame: FrameType | None) -> FrameType | None:
    """The model's frame, if the call came from there directly or through Python's own library."""
    while frame and places.is_standard(frame.f_code.co_filename):
        frame = frame.f_back
    return frame if frame and places.is_users(frame.f_code.co_filename) else None
