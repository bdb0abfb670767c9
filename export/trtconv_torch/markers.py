"""Operators that change nothing, and tell the exported graph what only the model knows of its sparse rows."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch import Tensor

from trtconv.graph.sparse_counts import COUNTED, IN_BATCH, MARKER_DOMAIN, register_markers


@torch.library.custom_op("trtconv_markers::counted", mutates_args=())
def counted(rows: Tensor, count: Tensor) -> Tensor:
    """Only the first `count` rows are real."""
    return rows.clone()


@torch.library.custom_op("trtconv_markers::in_batch", mutates_args=())
def in_batch(coordinates: Tensor, batch_size: int) -> Tensor:
    """A real row of a frame beyond the batch is an error."""
    return coordinates.clone()


for _marker in (counted, in_batch):
    _marker.register_fake(lambda rows, _: torch.empty_like(rows))
counted.register_autograd(lambda _, gradient: (gradient, None))


def translations() -> dict[Any, Callable[..., Any]]:
    register_markers()
    ours = onnxscript.values.Opset(MARKER_DOMAIN, 1)

    def write_counted(rows: Any, count: Any) -> Any:
        return getattr(ours, COUNTED)(rows, count)

    def write_in_batch(coordinates: Any, batch_size: int) -> Any:
        size = onnxscript.opset18.Constant(value=ir.tensor(batch_size, dtype=ir.DataType.INT32))
        return getattr(ours, IN_BATCH)(coordinates, size)

    markers = torch.ops.trtconv_markers
    return {markers.counted.default: write_counted, markers.in_batch.default: write_in_batch}
