"""Everything that is done to a portable graph on its way to a TensorRT."""

import warnings
from collections.abc import Collection

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import nodes
from trtconv.graph.importing import axes
from trtconv.graph.lowering import quirks
from trtconv.graph.lowering.tensorrt8 import lower_for_tensorrt8
from trtconv.graph.precision.rules import check_precision
from trtconv.graph.precision.specialise import specialise
from trtconv.graph.rows.capacities import choose_capacities


def prepare(
    model: ir.Model,
    precision: str | None,
    keep_fp32: Collection[str] = (),
    tensorrt8: bool = False,
    target: str = quirks.ANY,
) -> None:
    """Turns the portable form into what TensorRT's parser gets. Without a precision or `tensorrt8` it stays portable.

    `target` names the TensorRT where that is known, which spares the graph the rewrites that only others need.
    """
    if precision is not None:
        check_precision(precision)
    settled = model.metadata_props.get(nodes.PRECISION_KEY)
    if settled and (keep_fp32 or precision not in (None, settled)):
        raise Error(f"the file was converted for {settled} already. Start from the file that it was made from.")
    target = quirks.TRT8 if tensorrt8 else target
    if precision is None and target != quirks.TRT8:
        return
    if precision is not None:
        choose_capacities(model, {})
    quirks.mend(model, target)
    if target == quirks.TRT8:
        if found := quirks.obstacles(model, target):  # Its parser would ignore some of them.
            raise Error("\n\n".join(found))
        lower_for_tensorrt8(model)
    if precision is not None and not settled:
        specialise(model, precision, keep_fp32, target == quirks.TRT8)
        quirks.mend(model, target)  # Some findings depend on the types.
    axes.unname_unequal_axes(model, {})
    if target == quirks.ANY:
        for obstacle in quirks.obstacles(model, target):
            warnings.warn(obstacle, stacklevel=1)
