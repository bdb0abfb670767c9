"""Operators and notes that change nothing, and tell the graph what only the model knows of its tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch import Tensor
from torch.fx import traceback

from trtconv.errors import Error
from trtconv.graph.kinds import NEEDS_FP32
from trtconv.graph.nodes import COUNTED, IN_BATCH, MARKER_DOMAIN
from trtconv_torch.internals.dispatch import version

WITH_ROW_AXIS = "trtconv_with_row_axis"  # An attribute of what `squeeze` gave in a trace.
STATE_INPUT = "StateInput"
_GROUPS = "trtconv_groups"
flagger: ContextVar[Callable[[Tensor, str], None]] = ContextVar("flagger")  # The exporter sets it for its traces.


@torch.library.custom_op("trtconv_markers::counted", mutates_args=())
def counted(rows: Tensor, count: Tensor) -> Tensor:
    """Only the first `count` rows are real."""
    return rows.clone()


@torch.library.custom_op("trtconv_markers::resized", mutates_args=())
def resized(rows: Tensor, count: Tensor, like: Tensor | None) -> Tensor:
    """As `counted`, but in the trace the number of rows is that of `like`, or a new symbol.

    The model then reads that number from these rows, and the graph can tell it from any other.
    """
    return rows.clone()


@resized.register_fake
def _(rows: Tensor, count: Tensor, like: Tensor | None) -> Tensor:
    # At 2 or more, tests for an empty tensor and for broadcasting take the general way.
    size = torch.library.get_ctx().new_dynamic_size(min=2) if like is None else like.shape[0]
    return rows.new_empty(size, *rows.shape[1:])


@torch.library.custom_op("trtconv_markers::in_batch", mutates_args=())
def in_batch(coordinates: Tensor, batch_size: int) -> Tensor:
    """A real row of a frame beyond the batch is an error."""
    return coordinates.clone()


@torch.library.custom_op("trtconv_markers::state_input", mutates_args=())
def state_input(like: Tensor, number: int, an_input: Tensor) -> Tensor:
    """The exporter puts a new input of the graph in its place. With `an_input`, nothing takes it for a constant."""
    return like.clone()


def with_row_axis(rows: Tensor) -> Tensor:
    """Undoes `squeeze` on a single row of features, also where a trace cannot tell how many rows there are."""
    return vars(rows).get(WITH_ROW_AXIS, lambda: rows[None] if rows.dim() == 1 else rows)()


def in_fp32() -> AbstractContextManager[Any]:
    """What is traced inside stays in FP32 in every engine."""
    return traceback.annotate({NEEDS_FP32: True}) if traceback.has_preserved_node_meta() else nullcontext()


def require(holds: Tensor, suffix: str, rule: str) -> None:
    """A condition on the data. In a trace it becomes a flag with this suffix."""
    if torch.compiler.is_exporting():
        flagger.get()(holds, suffix)
    elif not holds:
        raise Error(f"{rule}.")


def note_groups(index: Tensor, groups: Any) -> None:
    """In a trace: the index has each number below `groups`, and no other."""
    vars(index)[_GROUPS] = version(index), groups


def noted_groups(index: Tensor) -> Any:
    written, groups = vars(index).get(_GROUPS, (None, None))
    return groups if groups is not None and written == version(index) else None


def groups_of(index: Tensor) -> Any:
    """One more than the largest index, or 0 without any."""
    if (groups := noted_groups(index)) is not None:
        return groups
    return torch.sym_max(torch.cat([index.flatten() + 1, index.new_zeros(1)]).amax().item(), 0)


for _marker in (counted, in_batch):
    _marker.register_fake(lambda rows, _: torch.empty_like(rows))
state_input.register_fake(lambda like, *_: torch.empty_like(like))
counted.register_autograd(lambda _, gradient: (gradient, None))
resized.register_autograd(lambda _, gradient: (gradient, None, None))


def translations() -> dict[Any, Callable[..., Any]]:
    ours = onnxscript.values.Opset(MARKER_DOMAIN, 1)

    def write_counted(rows: Any, count: Any, like: Any = None) -> Any:
        return getattr(ours, COUNTED)(rows, count)

    def with_number(marker: str) -> Callable[..., Any]:
        def write(tensor: Any, number: int, an_input: Any = None) -> Any:
            constant = onnxscript.opset18.Constant(value=ir.tensor(number, dtype=ir.DataType.INT32))  # type: ignore[arg-type]
            return getattr(ours, marker)(tensor, constant)

        return write

    markers = torch.ops.trtconv_markers
    return {
        markers.counted.default: write_counted,
        markers.resized.default: write_counted,
        markers.in_batch.default: with_number(IN_BATCH),
        markers.state_input.default: with_number(STATE_INPUT),
    }
