"""Leaves out `assert` statements on a tensor's value. They choose no branch, and an engine cannot make them."""

import ast
import functools
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from unittest import mock

import torch
from torch import Tensor

from trtconv_torch.exporting.short_cuts import has_short_cuts


@contextmanager
def passing() -> Iterator[None]:
    """Inside, a tensor that an assertion tests has the truth value that satisfies it."""
    read = Tensor.__bool__

    @functools.wraps(read)
    def truth(tensor: Tensor) -> bool:
        answer = _satisfying_answer(sys._getframe(1))
        if answer is None and has_short_cuts(sys._getframe(1)):
            answer = False  # These test a tensor only to skip a filter that would keep every box.
        return read(tensor) if answer is None else answer

    with mock.patch.object(Tensor, "__bool__", truth), mock.patch.object(torch, "_check_tensor_all_with"):
        yield


def _satisfying_answer(frame: FrameType) -> bool | None:
    """None outside an assertion, and in one that wants some of its terms true and others false."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # The file has changed since it was imported.
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            negations = sum(isinstance(part, ast.Not) for part in ast.walk(node.test))
            if negations == 0:
                return True
            if negations == 1 and isinstance(node.test, ast.UnaryOp) and isinstance(node.test.op, ast.Not):
                return False
    return None
