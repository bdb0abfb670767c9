"""How convolutions, pooling, padding and resizing change the size of each axis."""

import math
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.operators.deformable import DEFORM_CONV
from trtconv.operators.masked import MASKED_CONV
from trtconv.operators.volumetric import CONV, CONV_TRANSPOSE


class Scaling(NamedTuple):
    """floor(size * rate + shift)"""

    rate: Fraction = Fraction(1)
    shift: Fraction = Fraction(0)


def scalings(node: ir.Node) -> dict[int, Scaling]:
    """From the first input to the outputs, for the axes on which that is known."""
    operator, rank = nodes.operator_of(node), len(edit.shape_of(edit.input_at(node, 0)) or ())
    try:
        if edit.is_op(node, "Conv", "ConvTranspose") or operator in (CONV, CONV_TRANSPOSE, DEFORM_CONV, MASKED_CONV):
            weight = edit.shape_of(nodes.get_input(node, "weight") if operator else edit.input_at(node, 1))
            return _windows(node, (weight or ())[2:])
        if edit.is_op(node, "AveragePool", "MaxPool") and not node.attributes.get_int("ceil_mode", 0):
            return _windows(node, tuple(node.attributes.get_ints("kernel_shape", ())))
        if edit.is_op(node, "Pad") and edit.input_at(node, 3) is None:
            pads = edit.integers(node, 1, "pads") or []
            pairs = zip(pads[:rank], pads[rank:], strict=True)
            return {axis: Scaling(shift=Fraction(before + after)) for axis, (before, after) in enumerate(pairs)}
        if edit.is_op(node, "Resize", "Upsample") and "axes" not in node.attributes:
            scales = edit.constant(edit.input_at(node, 1 if len(node.inputs) == 2 else 2))
            crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
            if scales is not None and not crops:
                return {axis: Scaling(Fraction(float(s))) for axis, s in enumerate(scales) if 0 < s < math.inf}
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # A damaged node, which a later check names.
        pass
    return {}


def _windows(node: ir.Node, kernel: tuple[object, ...]) -> dict[int, Scaling]:
    attributes, rank, found = edit.attributes_of(node), len(kernel), {}
    strides, dilations = (attributes.get(name) or (1,) * rank for name in ("strides", "dilations"))
    pads, extra = (attributes.get(name) or (0,) * 2 * rank for name in ("pads", "output_padding"))
    same, transposed = attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER"), node.op_type.endswith("Transpose")
    for axis, taps in enumerate(kernel):
        if not isinstance(taps, int) or "output_shape" in attributes or (same and transposed):
            return {}
        stride = strides[axis]
        lost = 1 if same else dilations[axis] * (taps - 1) + 1 - pads[axis] - pads[rank + axis]
        found[2 + axis] = (
            Scaling(Fraction(stride), Fraction(lost - stride + extra[axis]))
            if transposed
            else Scaling(Fraction(1, stride), Fraction(stride - lost, stride))
        )
    return found
