"""What a trace assumes of a size that depends on the data. The graph checks it, and gives a flag among its outputs."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch import SymBool, Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from trtconv.signature import ASSUMPTION_SUFFIX, FRAMES_SUFFIX
from trtconv_torch import markers
from trtconv_torch.exporting import assertions, places, statements
from trtconv_torch.exporting.flat import FlatModel
from trtconv_torch.internals import tracing
from trtconv_torch.internals.hooks import Hook, Intercepted, hooked


@dataclass
class _Assumption:
    name: str
    condition: Any
    is_needed: Callable[[Sequence[Tensor]], bool]  # Given the model's outputs.


_assumptions: ContextVar[list[_Assumption]] = ContextVar("assumptions")


@contextmanager
def flagging(model: FlatModel) -> Iterator[None]:
    token, flagger = _assumptions.set([]), markers.flagger.set(_require)
    try:
        with hooked({Hook.SIZE_TRUTH: _truth, Hook.DATA_SIZE: _any_size}), mock.patch.object(model, "flags", _flags):
            yield
    finally:
        _assumptions.reset(token)
        markers.flagger.reset(flagger)


def _any_size(_: Intercepted, context: Any, **bounds: int) -> Any:
    """torchvision's `nms` would tell the trace that it keeps at least two boxes."""
    return context.new_dynamic_size(**bounds)


def _flags(outputs: Sequence[Tensor]) -> dict[str, Tensor]:
    flags: dict[str, Tensor] = {}
    for each in _assumptions.get():
        if each.is_needed(outputs):
            holds = each.condition
            broken = 1 - (holds[None] if isinstance(holds, Tensor) else torch.full((1,), holds, dtype=torch.bool)).int()
            flags[each.name] = flags[each.name].maximum(broken) if each.name in flags else broken
    return flags


def assume(condition: Any, is_needed: Callable[[Sequence[Tensor]], bool] = lambda _: True) -> None:
    _assumptions.get().append(_Assumption(_name_of_line() + ASSUMPTION_SUFFIX, condition, is_needed))


def _require(condition: Tensor, suffix: str) -> None:
    _assumptions.get().append(_Assumption(_name_of_line() + suffix, condition, lambda _: True))


def checking_frames(last_frame: Tensor, expected: int) -> Callable[[], None]:
    """Once the result is called, the graph refuses an input whose last frame has another number."""
    name, checks = _name_of_line() + FRAMES_SUFFIX, list[bool]()
    _assumptions.get().append(_Assumption(name, last_frame == expected, lambda _: any(checks)))
    return lambda: checks.append(True)


def _name_of_line() -> str:
    place = places.of_stack(traceback.walk_stack(sys._getframe()))
    return f"{place.layer}/line_{place.line}".lstrip("/")


def unsqueezed(tensor: Tensor, axis: int, is_proved: bool = False) -> Tensor:
    """What `squeeze` gives unless this axis has one row. That matters unless only `with_row_axis` reads the result."""
    result, graph, asked = torch.ops.aten.alias(tensor), tracing.recorded_graph(), []
    node = graph and next(iter(reversed(graph.nodes)))
    vars(result)[markers.WITH_ROW_AXIS] = lambda: asked.append(True) or tensor  # type: ignore[func-returns-value]
    if not is_proved:
        assume(
            tensor.shape[axis] != 1,
            lambda outputs: not asked or not node or bool(node.users) or any(each is result for each in outputs),
        )
    return result


def _truth(read: Intercepted, condition: SymBool) -> bool:
    """A sparse tensor is traced with at least two rows, which answers the model's tests for fewer."""
    try:
        answer, frame = bool(read(condition)), read.caller
    except GuardOnDataDependentSymNode:  # An assertion on a value is left out, as that on a tensor is.
        if (wanted := assertions.satisfying(read.caller)) is None:
            raise
        return wanted
    if (counts := tracing.data_symbols(condition)) and places.is_users(frame.f_code.co_filename):
        with_few = {tracing.expression(condition).subs(dict.fromkeys(counts, rows)) for rows in (0, 1)}
        # spconv's container only skips its dense layers on an empty cloud, which changes nothing.
        skips = type(frame.f_locals.get("self")).__name__ == "SparseSequential"
        if sympy.sympify(not answer) in with_few and not skips and not statements.makes_message(frame):
            assume(condition if answer else torch.sym_not(condition))
    return answer
