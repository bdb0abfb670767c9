"""Leaves out `assert` statements on a tensor's value. They choose no branch, and an engine cannot make them."""

import ast
from contextlib import AbstractContextManager
from types import FrameType

from torch import Tensor

from trtconv_torch.exporting import statements
from trtconv_torch.internals.hooks import Hook, Intercepted, hooked


def passing() -> AbstractContextManager[None]:
    """Inside, a tensor that an assertion tests has the truth value that satisfies it."""
    return hooked({Hook.TENSOR_TRUTH: _truth, Hook.TENSOR_CHECK: lambda *_: None})


def satisfying(frame: FrameType) -> bool | None:
    """The truth value that the frame's `assert` wants of each of its terms, if it is in one and there is one."""
    if (assertion := statements.running_assertion(frame)) is not None:
        negations = [part for part in ast.walk(assertion.test) if isinstance(part, ast.UnaryOp)]
        negations = [part for part in negations if isinstance(part.op, ast.Not)]
        if negations in ([], [assertion.test]):  # Otherwise it wants some of its terms true and others false.
            return not negations
    return None


def _truth(read: Intercepted, tensor: Tensor) -> bool:
    if (wanted := satisfying(read.caller)) is not None:
        return wanted
    return bool(read(tensor))
