"""Lets an export take the branches that the example input takes."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode

_READS = (
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__float__,
    Tensor.__index__,
    Tensor.item,
    Tensor.tolist,
    Tensor.equal,
    torch.equal,
    torch.allclose,
)
_INTERNAL = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class ExampleValues(TorchFunctionMode):
    """In a real run it notes each value that Python reads from a tensor. In the traced run it gives them back."""

    def __init__(self) -> None:
        super().__init__()
        self._by_line: dict[tuple[str, int], deque[Any]] = defaultdict(deque)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        original = getattr(func, "__wrapped__", func)
        if not any(original is read for read in _READS):
            return func(*args, **(kwargs or {}))
        frame: Any = sys._getframe(1)
        while frame.f_code.co_filename.startswith(_INTERNAL):
            frame = frame.f_back
        values = self._by_line[frame.f_code.co_filename, frame.f_lineno]
        if torch.compiler.is_exporting() and values:
            return values.popleft()
        result = func(*args, **(kwargs or {}))
        if not is_fake(args[0]):
            values.append(result)
        return result
