"""The deformable operators."""

import math

from trtconv.operators import convolution
from trtconv.operators.shapes import require, require_shape, with_channels
from trtconv.operators.spec import Arguments, Operator, Planned, Port, Role


def _plan_deform_conv(a: Arguments) -> Planned:
    output, derived, packing = convolution.plan_convolution(a, 4, 5)
    convolution.require_groups(a.offset_group, "offset groups", derived["input_channels"], "input")
    require(not (a.joint_mask and a.mask is not None), "a node with a joint mask takes no mask input")
    kernel = packing.shape[1:-1]
    samples = a.offset_group * math.prod(kernel)
    require_shape("offset", a.offset, with_channels(output, samples * (len(kernel) + bool(a.joint_mask))))
    require_shape("mask", a.mask, with_channels(output, samples))
    convolution.check_fusion(a, output)
    return [output], derived, packing


DEFORM_CONV = Operator(
    "deform_conv",
    (
        Port("input", Role.FEATURES),
        Port("offset", Role.POSITIONS),
        Port("weight", Role.WEIGHTS),
        Port("mask", Role.POSITIONS, optional=True),
        *convolution.FUSED_INPUTS,
    ),
    convolution.OUTPUT,
    {
        **convolution.WINDOW,
        "group": 1,
        "offset_group": 1,
        "joint_mask": 0,
        "mask_sigmoid": 0,
        "mask_gain": 1.0,
        **convolution.ACTIVATION,
    },
    _plan_deform_conv,
)
