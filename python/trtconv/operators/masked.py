"""Sparse-mask convolution, and the list of active pixels that the layers with one mask share."""

from trtconv.operators import convolution
from trtconv.operators.shapes import differ, require, require_rank, require_shape, with_channels
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role

NORM = ("mean", "rstd", "gamma", "beta")


def _resolve_active_pixels(a: Arguments) -> Resolution:
    require_rank("mask", a.mask, 4)
    require_shape("mask", a.mask, with_channels(a.mask, 1))
    return [a.mask, (1,)], {}, None


ACTIVE_PIXELS = Operator(
    "active_pixels",
    (Port("mask", Role.INDICES),),
    (Port("pixels", Role.INDICES), Port("count", Role.INDICES)),
    {},
    _resolve_active_pixels,
    arguments="mask",
)


def _resolve_masked_conv(a: Arguments) -> Resolution:
    output, derived, packing = convolution.resolve_convolution(a, 4)
    shared = len(a.pixels) == 4 and not differ(a.pixels[0], 1)
    require_shape("mask", a.pixels, (1 if shared else output[0], 1, *output[2:]))
    require_shape("count", a.count, (1,))
    convolution.check_fusion(a, output)
    require(len({getattr(a, name) is None for name in NORM}) == 1, "a norm needs mean, rstd, gamma and beta")
    if a.mean is not None:
        require_rank("mean", a.mean, 2)
        if isinstance(a.mean[1], int):
            convolution.require_groups(a.mean[1], "norm groups", output[1], "output")
        for name in NORM:
            require_shape(name, getattr(a, name), (output[0], a.mean[1]) if name in NORM[:2] else output[1:2])
    return [output], derived, packing


MASKED_CONV = Operator(
    "masked_conv",
    (
        Port("input", Role.FEATURES),
        *ACTIVE_PIXELS.outputs,
        Port("weight", Role.WEIGHTS),
        *convolution.FUSED_INPUTS,
        *(Port(name, Role.FLOATS, optional=True) for name in NORM),
    ),
    convolution.OUTPUT,
    {**convolution.WINDOW, "group": 1, "fill": 0.0, **convolution.ACTIVATION},
    _resolve_masked_conv,
    arguments="input pixels count weight scale bias residual mean rstd gamma beta strides pads dilations group fill"
    " activation alpha",
    additions=(convolution.SILU,),
)
