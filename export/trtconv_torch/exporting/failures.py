"""Explains why a model could not be traced, in the terms of the user's code."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from trtconv.errors import Error
from trtconv_torch.exporting import places
from trtconv_torch.exporting.places import Place, summary
from trtconv_torch.recognisers import bytecode, finding

_ADVICE = "trtconv_advice"


class Retry(Exception):
    """A failure that another way of tracing may not have."""

    def __init__(self, message: str, in_operator: bool = False) -> None:
        super().__init__(message)
        self.in_operator = in_operator


class BranchOnValue(Error):
    """Following the example may cure it."""


class BranchOnSize(Error):
    """One that depends on the data."""


def on_value(place: str, remark: str = "") -> Error:
    return BranchOnValue(
        f"the model branches on a tensor's value, which an engine cannot do.{place}\n"
        + f"{remark} Use torch.where or torch.cond.".lstrip()
    )


def on_size(place: str, remark: str = "") -> Error:
    return BranchOnSize(
        f"the model branches on a size that depends on a tensor's values, which an engine cannot do.{place}\n"
        + f"{remark} Write it so that it treats any number of rows alike, or export the part before this line.".lstrip()
    )


def on_text(place: str) -> Error:
    return Error(
        f"the model turns a tensor into text, which an engine cannot do.{place}\n"
        "Text may be printed, logged or raised. For the key of a cache, use the tensor's shape."
    )


@contextlib.contextmanager
def locating() -> Iterator[None]:
    """Reads a failure's frames at once, since torch.export clears their variables."""
    try:
        yield
    except Exception as error:
        vars(error).update({places.IN_ERROR: places.of_error(error), _ADVICE: _advice_on_function(error)})
        raise


def explained(error: Exception, fixing: Place, names: Sequence[str], is_dynamic: bool) -> Exception:
    """`fixing` is where a size first became a constant, and `names` are the inputs'."""
    if isinstance(error, BranchOnValue | BranchOnSize):
        return error
    on_code = vars(error).get(finding.ADVICE)  # Code with a known name that was traced as it is written.
    place = str(places.of_error(error)) + (f"\n{on_code}" if on_code else "")
    advice = "" if on_code else vars(error).get(_ADVICE, "")
    if isinstance(error, GuardOnDataDependentSymNode):
        if re.search(r"Size-like symbols: u", str(error)):
            return on_size(place)
        return on_value(place)
    if ".numpy() is not supported" in str(error) and not advice:
        return Retry(
            f"the model computes in NumPy, which cannot be traced.{place}\nWrite the function that holds this line in "
            "PyTorch, and give it to trtconv_torch.register_function."
        )
    if "Constraints violated" in str(error):
        fixed = dict.fromkeys(re.findall(r"L\['tensors'\]\[(\d+)\]\.size\(\)\[(\d+)\]", str(error)))
        named = ", ".join(f"{names[int(index)]}.shape[{axis}]" for index, axis in fixed)
        return Retry(
            f"the model fixes an axis that was asked to be dynamic: {named or summary(error)}.{fixing}\n"
            "Change that line, or leave the axis out of the dynamic ones."
        )
    if isinstance(error, torch.onnx.OnnxExporterError):
        return Retry(
            f"PyTorch cannot write the model as ONNX: {summary(list(places.causes(error))[-1])}{place}\n"
            "Write that step with other operators, in the model or with trtconv_torch.register_layer."
        )
    return Retry(
        f"cannot export the model: {summary(error)}{place}{advice}", is_dynamic and isinstance(error, RuntimeError)
    )


def _advice_on_function(error: Exception) -> str:
    running = set() if isinstance(error, Error) else {frame.f_code for frame, _ in places.stack_of(error)}
    for function in bytecode.subclasses(torch.autograd.Function):
        code = getattr(inspect.unwrap(vars(function).get("forward", print)), "__code__", None)
        if code and code in running and places.is_users(code.co_filename):
            return (
                f"\n{function.__name__} is a function that trtconv does not know, and compiled code cannot be traced. "
                "Replace it in PyTorch with trtconv_torch.register_function, or its layer with register_layer. If you "
                "have a TensorRT plugin for it, write the plugin's node there with torch.onnx.ops.symbolic, export "
                "with --no-check, and build with --plugin-lib."
            )
    return ""
