"""Everything that is done to a portable graph on its way to a TensorRT."""

from collections.abc import Collection

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import nodes
from trtconv.graph.lowering.tensorrt8 import lower_for_tensorrt8
from trtconv.graph.precision.rules import check_precision
from trtconv.graph.precision.specialise import specialise


def prepare(model: ir.Model, precision: str | None, keep_fp32: Collection[str] = (), tensorrt8: bool = False) -> None:
    """Turns the portable form into what TensorRT's parser gets."""
    if precision is not None:
        check_precision(precision)
    settled = model.metadata_props.get(nodes.PRECISION_KEY)
    if settled and (keep_fp32 or precision not in (None, settled)):
        raise Error(f"the file was converted for {settled} already. Start from the file that it was made from.")
    if tensorrt8:
        lower_for_tensorrt8(model)
    if precision is not None and not settled:
        specialise(model, precision, keep_fp32)
