"""Reads `if mask.any()`, `if mask.all()` and `if mask.sum() > 0` as tests of the number of rows that a mask selects."""

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trtconv_torch.exporting import assertions, data_branches, places
from trtconv_torch.internals.dispatch import version

_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")
_REDUCTIONS = {"any": ("ne", 0), "all": ("eq", 0), "sum": None, "count_nonzero": None}


class _Test(NamedTuple):
    mask: Tensor
    versions: tuple[int, int]  # Of the mask and of the result.
    comparison: tuple[str, int] | None  # Of the count. None for the count itself.
    is_inverted: bool = False  # It counts the rows that the mask leaves out.


class MaskTests(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._tests: Any = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if torch.compiler.is_dynamo_compiling() or kwargs or not isinstance(first, Tensor):
            return func(*args, **(kwargs or {}))
        test = self._tests.get(first)
        test = test if test and test.versions == (version(test.mask), version(first)) else None
        if test and name == "__bool__" and not (test.is_inverted and _is_asserted()):
            compare, number = test.comparison or ("ne", 0)
            count = (~test.mask if test.is_inverted else test.mask).nonzero().shape[0]
            return data_branches.answer_on_mask(getattr(operator, compare)(count, number))
        result, name = func(*args), name.strip("_")
        if name in _REDUCTIONS and len(args) == 1 and first.dtype == torch.bool:
            self._tests[result] = _Test(first, (version(first), version(result)), _REDUCTIONS[name], name == "all")
        elif test and not test.comparison and name in _COMPARISONS and type(args[1]) is int:
            self._tests[result] = _Test(test.mask, (version(test.mask), version(result)), (name, args[1]))
        return result


def _is_asserted() -> bool:
    frame = places.users_frame(sys._getframe())
    return frame is None or assertions.satisfying(frame) is not None
