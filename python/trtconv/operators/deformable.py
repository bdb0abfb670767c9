"""The deformable operators."""

import math

from trtconv.operators import convolution
from trtconv.operators.packing import CHANNEL_ALIGNMENT
from trtconv.operators.shapes import fixed, require, require_rank, require_shape, with_channels
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role


def _resolve_deform_conv(a: Arguments) -> Resolution:
    output, derived, packing = convolution.resolve_convolution(a, 4, 5)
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
    _resolve_deform_conv,
    arguments="input offset weight mask scale bias residual strides pads dilations group offset_group joint_mask "
    "mask_sigmoid mask_gain activation alpha",
    additions=(convolution.SILU,),
)


def _resolve_deform_sample(a: Arguments) -> Resolution:
    require_rank("input", a.input, 4)
    kernel = convolution.required_list(a, "kernel_shape", 2)
    convolution.require_groups(a.group, "groups", fixed("the channel count", a.input[3]), "input")
    taps = math.prod(kernel)
    require(not a.remove_center or (taps % 2 == 1 and taps > 1), "only an odd kernel has a centre to remove")
    samples = a.group * (taps - bool(a.remove_center))
    pixels = (a.input[0], *convolution.window_sizes(a, a.input[1:3], kernel))
    packed = 3 * samples + -3 * samples % CHANNEL_ALIGNMENT
    require_shape("offset", a.offset, (*pixels, packed if a.mask is None else 2 * samples))
    require_shape("mask", a.mask, (*pixels, samples))
    return [(*pixels, a.input[3])], {}, None


# Without a mask, `offset` is DCNv4's packed tensor.
DEFORM_SAMPLE = Operator(
    "deform_sample",
    (
        Port("input", Role.FEATURES, channels_first=False),
        Port("offset", Role.POSITIONS, channels_first=False),
        Port("mask", Role.POSITIONS, optional=True, channels_first=False),
    ),
    (Port("output", Role.FEATURES, channels_first=False),),
    {"kernel_shape": (), **convolution.WINDOW, "group": 1, "offset_scale": 1.0, "softmax": 0, "remove_center": 0},
    _resolve_deform_sample,
    arguments="input offset mask kernel_shape strides pads dilations group offset_scale softmax remove_center",
)
